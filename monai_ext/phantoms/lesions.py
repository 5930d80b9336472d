"""Head slices with irregular lesions."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_ext.phantoms.segmentation_cases import PhantomCase, write_phantom_cases

__all__ = ["lesion_phantom", "write_lesion_phantoms"]


def lesion_phantom(
    size: tuple[int, int] = (144, 120), seed: int = 0, lesions: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Generate a uint8 (H, W) slice and its boolean mask. A brighter scalp prevents segmentation by thresholding."""
    random = np.random.default_rng(seed)
    y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in size), indexing="ij")

    def sample_texture(scale: float) -> np.ndarray:
        noise = ndimage.gaussian_filter(random.normal(size=size), scale * min(size))
        return noise / noise.std()

    radius = np.hypot(y, x) / random.uniform(0.82, 0.95) + 0.015 * sample_texture(0.1)
    brain = radius < 0.84
    image = np.where(brain, 0.38 + 0.06 * np.tanh(2 * sample_texture(0.025)), 0.85 * ((radius > 0.91) & (radius < 1)))
    image[np.hypot(y / 0.28, (np.abs(x) - 0.08 - 0.6 * y**2) / 0.05) < 1] = 0.12  # ventricles
    mask = np.zeros(size, bool)
    for _ in range(lesions):
        center_y, center_x = random.uniform(-0.4, 0.4, 2)
        distance = np.hypot(y - center_y, x - center_x) / random.uniform(0.14, 0.32)
        mask |= (distance * (1 + 0.15 * sample_texture(0.04)) < 1) & brain
    image[mask] = (random.uniform(0.52, 0.68) + 0.04 * sample_texture(0.03))[mask]
    image = ndimage.gaussian_filter(image, 0.8) * (1 + 0.08 * sample_texture(0.4).clip(-3, 3)) * random.uniform(0.6, 1)
    image = np.abs(image + random.normal(0, 0.03, size))
    return (255 * image.clip(0, 1)).astype(np.uint8), mask


def write_lesion_phantoms(folder: Path, patients: int = 30, seed: int = 0) -> Path:
    """Write four slices per patient, one without a lesion, and return the case list. A fifth is the test split."""

    def make_case(patient_index: int, slice_index: int) -> PhantomCase:
        slice_seed, patient = 1_000_000 * seed + 4 * patient_index + slice_index, f"phantom{patient_index:02}"
        image, mask = lesion_phantom(seed=slice_seed, lesions=(0, 1, 1, 2)[slice_index])
        name = f"{patient}_{slice_index}.png"
        return PhantomCase(patient_index, patient, {f"images/{name}": image, f"masks/{name}": mask * np.uint8(255)})

    return write_phantom_cases(folder, (make_case(*indices) for indices in np.ndindex(patients, 4)))
