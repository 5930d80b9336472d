"""Small abdominal CT phantoms with an organ that contains lesions."""

from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from monai_ext.phantoms.segmentation_cases import PhantomCase, write_phantom_cases

__all__ = ["volume_phantom", "write_volume_phantoms"]

EXTENT_MM = (64, 48, 48)


def volume_phantom(
    spacing: tuple[float, float, float] = (2.0, 2.0, 3.0), seed: int = 0, lesions: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Generate int16 HU and uint8 classes, both (X, Y, Z) in RAS order. Class 1 is the organ and 2 its lesions.

    A vessel has the intensity of the organ and the lesions that of muscle, so thresholding segments neither.
    """
    random = np.random.default_rng(seed)
    size = np.round(np.divide(EXTENT_MM, spacing)).astype(int)
    points = np.stack(np.meshgrid(*((np.arange(length) + 0.5) / length * 2 - 1 for length in size), indexing="ij"), -1)

    def compute_distance(center: np.ndarray, radii: np.ndarray) -> np.ndarray:
        return np.linalg.norm((points - center) / radii, axis=-1)

    def make_cylinder(x: float, y: float, radius: float) -> np.ndarray:
        return compute_distance(np.array([x, y, 0]), np.array([radius, radius, np.inf])) < 1

    image = np.where(make_cylinder(0, 0, 1.15), -90.0, -1000.0)
    image[make_cylinder(0, 0, 1.0)] = 45
    image[make_cylinder(-0.5, random.uniform(0.1, 0.4), 0.2)] = 130
    image[make_cylinder(-0.35, -0.55, 0.22)] = 500
    center = random.uniform(-0.08, 0.08, 3) + np.array([0.3, 0, 0])
    radii = random.uniform(0.9, 1.1, 3) * (0.48, 0.62, 0.7)
    perturbation = 1 + 0.08 * np.sin(points @ random.normal(0, 3, 3))
    label = (compute_distance(center, radii) * perturbation < 1).astype(np.uint8)
    for _ in range(lesions):
        lesion_center = center + radii * random.uniform(-0.35, 0.35, 3)
        inside = compute_distance(lesion_center, radii * random.uniform(0.35, 0.5)) < 1
        label[inside & (label > 0)] = 2
    image[label == 1] = random.uniform(115, 145)
    image[label == 2] = random.uniform(30, 60)
    image = ndimage.gaussian_filter(image, 0.8 / np.array(spacing)) + random.normal(0, 12, size)
    return image.round().astype(np.int16), label


def write_volume_phantoms(folder: Path, patients: int = 20, seed: int = 0) -> Path:
    """Write one CT per patient, in several spacings and axis orders, and return the case list.

    A fifth is the test split.
    """

    def make_case(index: int) -> PhantomCase:
        spacing, name = (2.0, 2.0, 1.5 if index % 4 == 3 else 3.0), f"phantom{index:02}"
        orientation = np.array([[0, -1], [1, -1], [2, 1]] if index % 2 else [[1, 1], [2, -1], [0, 1]])
        image, label = (
            nibabel.Nifti1Image(voxels, np.diag([*spacing, 1])).as_reoriented(orientation)
            for voxels in volume_phantom(spacing, 1_000_000 * seed + index, lesions=(1, 2, 1, 1, 2, 0)[index % 6])
        )
        return PhantomCase(index, name, {f"images/{name}.nii.gz": image, f"labels/{name}.nii.gz": label})

    return write_phantom_cases(folder, map(make_case, range(patients)))
