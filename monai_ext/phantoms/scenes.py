"""Cluttered color scenes with one salient object."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_ext.phantoms.segmentation_cases import PhantomCase, write_phantom_cases

__all__ = ["scene_phantom", "write_scene_phantoms"]


def scene_phantom(size: tuple[int, int] = (96, 128), seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Generate a uint8 (H, W, 3) image and its boolean mask: a sharp object among blurred distractors of any color."""
    random = np.random.default_rng(seed)
    rows, columns = np.indices(size) / min(size)

    def sample_shape(radius: float, margin: float) -> np.ndarray:
        center_row, center_column = random.uniform(margin, 1 - margin, 2) * size / min(size)
        offsets = (columns - center_column) + 1j * (rows - center_row)
        lobes = 0.2 * np.cos(random.integers(2, 6) * np.angle(offsets) + random.uniform(0, 7))
        return np.abs(offsets) < radius * (1 + lobes)

    image = np.full((*size, 3), random.uniform(0.2, 0.8, 3))
    for _ in range(8):
        image[sample_shape(random.uniform(0.1, 0.3), 0)] = random.random(3)
    image = ndimage.gaussian_filter(image, (0.04 * min(size), 0.04 * min(size), 0))
    mask = sample_shape(random.uniform(0.15, 0.3), 0.3)
    image[mask] = random.random(3) + ndimage.gaussian_filter(random.normal(0, 0.3, size), 1)[mask, None]
    return (255 * (image + random.normal(0, 0.02, image.shape)).clip(0, 1)).astype(np.uint8), mask


def write_scene_phantoms(folder: Path, patients: int = 100, seed: int = 0) -> Path:
    """Write `patients` scenes and return the case list. A fifth is the test split."""

    def make_case(index: int) -> PhantomCase:
        (image, mask), name = scene_phantom(seed=1_000_000 * seed + index), f"scene{index:03}"
        return PhantomCase(index, name, {f"images/{name}.jpg": image, f"masks/{name}.png": mask})

    return write_phantom_cases(folder, map(make_case, range(patients)))
