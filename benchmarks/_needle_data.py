"""The training list and the test volumes of the needle benchmarks. Every needle in them is simulated."""

from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from benchmarks._harness import get_data_directory
from monai_ext.data import read_scan, write_csv
from monai_ext.ops.needle.shape import Needle, rasterize_needles
from monai_ext.phantoms import NeedleSimulator, speckle_phantom

RESECT = {"Case2": "train", "Case3": "train", "Case4": "train", "Case23": "val"}
Volume = tuple[np.ndarray, np.ndarray]
Cases = Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]  # the background type, image, mask and affine
CROP_SIZE = 64
SPINE = "plus_us/SpinePhantomFreehandReconstructed.mha"


def write_training_list(directory: Path) -> Path:
    """Write a data list of four needle-free brain scans without masks."""
    scans = get_data_directory() / "msi_us" / "resect_us"
    rows = [{"image": scans / f"{name}.nii.gz", "patient": name, "split": split} for name, split in RESECT.items()]
    write_csv(directory / "train.csv", rows)
    return directory / "train.csv"


def write_test_set(directory: Path, count: int, development: bool = False, name: str = "test") -> Path:
    """Write the test set `name`, with a size proportional to `count`. The ``lab`` column is the background type.

    ``test`` has `count` volumes per type, a quarter of them needle-free. ``empty`` has no needles, and ``several`` two
    to five per volume. The `development` sets, which were used for tuning, have the validation scan and other seeds.
    """
    generate = {"test": _generate_test_volumes, "empty": _generate_empty_volumes, "several": _generate_several_needles}
    list_path, rows = directory / "test.csv", []
    if list_path.exists():
        return list_path
    directory.mkdir(parents=True, exist_ok=True)
    for case_index, (background_type, image, mask, affine) in enumerate(generate[name](count, development)):
        files = {"image": f"{case_index:03}.nii", "label": f"{case_index:03}_mask.nii.gz"}
        for file_name, voxels in zip(files.values(), (image, mask), strict=True):
            nibabel.Nifti1Image(voxels, affine).to_filename(directory / file_name)
        rows.append(
            files
            | {
                "patient": background_type
                if background_type in ("brain", "spine")
                else f"{background_type} {case_index}",
                "lab": background_type,
            }
        )
    write_csv(list_path, rows)
    return list_path


def _generate_test_volumes(count: int, development: bool) -> Cases:
    brain = _read_volume(f"resect_us/Case{23 if development else 24}.nii.gz")
    spine = _read_volume(SPINE)
    for index in range(count):
        seed, has_needle = 1000 * (1 + development) + index, index % 4 != 3
        rng = np.random.default_rng([seed, 7])
        backgrounds = {
            "brain": (*brain, None),
            "speckle 0.2 mm": (speckle_phantom((150, 130, 140), 0.2, seed), np.diag([0.2, 0.2, 0.2, 1]), 1),
            "speckle 0.36 mm": (speckle_phantom((128, 112, 104), 0.36, seed + 500), np.diag([0.36, 0.36, 0.36, 1]), 1),
        }
        if index < count // 2:
            backgrounds["spine"] = (*spine, None)
        for background_type, (background, affine, beam_axis) in backgrounds.items():
            image = background.copy()
            needle = NeedleSimulator()(image, affine, rng, beam_axis, has_needle)
            yield background_type, image, _create_label([needle] if needle else [], image.shape, affine), affine
        background, affine = brain if index % 8 < 4 else _generate_envelope(rng)
        yield "other simulator", *_insert_gaussian_ridge(background, affine, rng, has_needle), affine


def _generate_empty_volumes(count: int, development: bool) -> Cases:
    """Generate the untouched real scans, then 6.25 * `count` cubes of 64 voxels, which have the test's distractors."""
    brain, spine = _read_volume(f"resect_us/Case{23 if development else 24}.nii.gz"), _read_volume(SPINE)
    for image, affine in (brain, spine):
        yield "untouched", image, np.zeros(image.shape, np.uint8), affine
    for index in range(round(6.25 * count)):
        seed, background_type = (
            10_000 * (1 + development) + index,
            ("brain", "speckle", "brain", "spine", "speckle")[index % 5],
        )
        rng = np.random.default_rng([seed, 7])
        if background_type == "speckle":
            image, affine = speckle_phantom((CROP_SIZE,) * 3, 0.5, seed), np.diag([0.5, 0.5, 0.5, 1])
        else:
            image, affine = _sample_crop(*(brain if background_type == "brain" else spine), rng)
        NeedleSimulator()(image, affine, rng, 1 if background_type == "speckle" else None, needle=False)
        yield background_type, image, np.zeros(image.shape, np.uint8), affine


def _generate_several_needles(count: int, development: bool) -> Cases:
    brain = _read_volume(f"resect_us/Case{23 if development else 24}.nii.gz")
    for index in range(count):
        seed, is_brain = 20_000 * (2 + development) + index, index // 4 % 2 == 0
        speckle_affine = np.diag([0.4, 0.4, 0.4, 1])
        image, affine = (
            (brain[0].copy(), brain[1]) if is_brain else (speckle_phantom((96,) * 3, 0.4, seed), speckle_affine)
        )
        rng = np.random.default_rng([seed, 7])
        needles = NeedleSimulator().insert_needles(image, affine, rng, None if is_brain else 1, 2 + index % 4)
        yield "brain" if is_brain else "speckle", image, _create_label(needles, image.shape, affine), affine


def _sample_crop(image: np.ndarray, affine: np.ndarray, rng: np.random.Generator) -> Volume:
    """Crop a cube around a random voxel of the field of view."""
    center = np.unravel_index(rng.choice(np.flatnonzero(image)), image.shape)
    corner = np.clip(np.array(center) - CROP_SIZE // 2, 0, np.maximum(np.array(image.shape) - CROP_SIZE, 0))
    return image[*map(slice, corner, corner + CROP_SIZE)].copy(), affine


def _create_label(needles: list[Needle], shape: tuple[int, ...], affine: np.ndarray) -> np.ndarray:
    """Rasterize `needles` and label their tips, so that the targets do not depend on `orient_needle`."""
    label = rasterize_needles(needles, shape, affine)
    for needle in needles:
        voxels = np.argwhere(needle.mask(shape, affine))
        label[*voxels[needle.locate(voxels @ affine[:3, :3].T + affine[:3, 3])[0].argmax()]] = 2
    return label


def _read_volume(name: str) -> Volume:
    scan = read_scan(get_data_directory() / "msi_us" / name)
    return np.ascontiguousarray(scan.values[0], np.float32), scan.affine


def _generate_envelope(rng: np.random.Generator) -> Volume:
    """Generate speckle without log compression, with anisotropic voxels and a bright layer."""
    sizes = rng.uniform([0.25, 0.2, 0.4], [0.45, 0.3, 0.7])
    shape = np.rint(40 / sizes).astype(int)
    parts = [ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), 0.8) for _ in range(2)]
    x, y, z = np.ogrid[0 : 40 : shape[0] * 1j, 0 : 40 : shape[1] * 1j, 0 : 40 : shape[2] * 1j]
    layer = y - rng.uniform(10, 30) - 0.2 * x + 2 * np.sin(z / 7)
    return (np.hypot(*parts) * (1 + 3 * np.exp(-(layer**2)))).astype(np.float32), np.diag([*sizes, 1])


def _insert_gaussian_ridge(
    background: np.ndarray, affine: np.ndarray, rng: np.random.Generator, has_needle: bool
) -> Volume:
    """Insert a randomly posed Gaussian ridge without a shadow, in 12 bits, independently of `NeedleSimulator`."""
    inside = np.nonzero(background)
    points, image = np.column_stack(inside) @ affine[:3, :3].T, background.copy()
    mask = np.zeros(image.shape, np.uint8)
    if has_needle:
        start, length = points[rng.integers(len(points))], rng.uniform(12, 35)
        chord = points[np.abs(np.linalg.norm(points - start, axis=1) - length).argmin()] - start
        fraction = (points - start) @ chord / (chord @ chord)
        distance = np.linalg.norm(points - start - fraction.clip(0, 1)[:, None] * chord, axis=1)
        radius, mean = rng.choice([0.36, 0.735]), image[inside].mean()
        ridge = np.exp(-0.5 * (distance / (radius * rng.uniform(0.8, 1.2))) ** 2)
        image[inside] += mean * rng.uniform(1.5, 5) * ridge * rng.gamma(16, 1 / 16, len(ridge))
        mask[inside] = (distance <= radius) & (fraction >= 0) & (fraction <= 1)
    return np.ceil(image * 4095 / image.max()).astype(np.int16) - 1000, mask
