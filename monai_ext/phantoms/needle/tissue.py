"""Synthetic B-mode speckle volumes."""

from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from monai_ext.data import atomic_write, write_csv
from monai_ext.ops.needle.grids import sample_grids
from monai_ext.ops.needle.shape import complete_frames, normalize_vectors, orthogonalize_vectors
from monai_ext.phantoms.needle.insert import NeedleSimulator

__all__ = ["speckle_backgrounds", "speckle_phantom", "write_needle_phantoms"]

BEAM_AXIS = 1


def speckle_phantom(shape: Sequence[int] = (64, 64, 64), spacing: float = 0.5, seed: int = 0) -> np.ndarray:
    """Generate float32 intensities in [1, 255], with the beam along axis 1. Half of the seeds give a sector scan.

    The speckle is the log-compressed envelope of blurred complex noise. Its brightness is modulated by tissue regions,
    muscle-like layers, dark cysts and the depth. Voxels outside the sector are 0.
    """
    rng, size = np.random.default_rng(seed), np.array(shape)
    speckle_sigma = rng.uniform(0.12, 0.4) * np.array([1.3, 0.7, rng.uniform(1.3, 2)]) / spacing
    power = np.zeros(shape, np.float32)
    for _ in range(2 * int(rng.choice([1, 1, 2]))):  # real and imaginary part of each compounded frame
        power += ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), speckle_sigma, truncate=3) ** 2
    decibels = 10 * np.log10(power / power.mean() + 1e-4)

    def generate_texture(scales_mm: Sequence[float], normal: np.ndarray) -> np.ndarray:
        """Generate smooth noise with a standard deviation of about 1, and `scales_mm` along and across `normal`."""
        frame = complete_frames(normal, orthogonalize_vectors(rng.normal(size=3), normal))
        steps = frame.T * spacing / np.array(scales_mm)
        noise_shape = np.ceil(size @ np.abs(steps)).astype(int) + 2
        noise = rng.standard_normal(noise_shape, np.float32)
        return 1.8 * sample_grids(noise, (noise_shape[None] - 1) / 2, steps[None], shape)[0]

    layer_normal = normalize_vectors(np.eye(3)[BEAM_AXIS] + rng.normal(0, 0.35, 3))
    decibels += rng.uniform(1, 4) * generate_texture([7, 10, 10], layer_normal)
    decibels += rng.uniform(0, 3.5) * generate_texture(rng.uniform([0.7, 4, 2], [1.6, 10, 6]).tolist(), layer_normal)
    cyst_decibels, cyst_field = rng.uniform(5, 20), generate_texture([6, 14, 6], normalize_vectors(rng.normal(size=3)))
    decibels -= cyst_decibels * np.clip(3 * (cyst_field - 1.6), 0, 1)
    lateral, depth, elevation = np.ogrid[-1 : 1 : size[0] * 1j, 0 : 1 : size[1] * 1j, -1 : 1 : size[2] * 1j]  # type: ignore[misc]
    decibels -= (rng.uniform(-1, 7) * depth).astype(np.float32)
    image = rng.uniform(50, 90) * (1 + decibels / rng.uniform(18, 40))
    image = ndimage.gaussian_filter(image, rng.uniform(0.05, 0.25) / spacing).clip(1, 255)
    if rng.random() < 0.5:
        image *= np.maximum(abs(lateral), abs(elevation)) < rng.uniform(0.45, 0.8) + 0.6 * depth
    return image


def speckle_backgrounds(count: int, spacing: float, seed: int = 0, side: int = 64) -> list[np.ndarray]:
    """Generate `count` training cubes with the beam along axis 0 and a mean of 1, as from `NormalizeUltrasound`."""
    cubes = (speckle_phantom((side,) * 3, spacing, 2**32 + 1000 * seed + index) for index in range(count))
    return [(cube / cube[cube > 0].mean()).swapaxes(0, BEAM_AXIS) for cube in cubes]


def write_needle_phantoms(
    folder: Path, patients: int = 24, seed: int = 0, size_mm: Sequence[float] = (28.0, 24.0, 26.0)
) -> Path:
    """Write one volume and mask per patient, in three spacings, and return the data list's path.

    Every fifth patient is in the test split, and every sixth has no needle.
    """
    rows, simulator = [], NeedleSimulator(length=(10, 30), distractors=(1, 3))
    for patient in range(patients):
        spacing, patient_seed = (0.5, 0.4, 0.36)[patient % 3], 1_000_000 * seed + patient
        affine = np.diag([spacing, -spacing, spacing, 1])
        image = speckle_phantom([round(side / spacing) for side in size_mm], spacing, patient_seed)
        needle = simulator(image, affine, np.random.default_rng([patient_seed, 1]), BEAM_AXIS, patient % 6 != 2)
        mask = needle.mask(image.shape, affine) if needle else np.zeros(image.shape, np.uint8)
        files = {"image": f"images/phantom{patient:02}.nii.gz", "label": f"labels/phantom{patient:02}.nii.gz"}
        for name, voxels in zip(files.values(), (np.ceil(image).clip(0, 255).astype(np.uint8), mask), strict=True):
            with atomic_write(folder / name) as temporary_path:
                nibabel.Nifti1Image(voxels, affine).to_filename(temporary_path)
        rows.append(files | {"patient": f"phantom{patient:02}", "split": "test" if patient % 5 == 4 else "train"})
    write_csv(folder / "cases.csv", rows)
    return folder / "cases.csv"
