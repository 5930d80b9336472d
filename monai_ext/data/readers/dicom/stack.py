"""Sort the frames of a series by position, and define the regular grid on which they are read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monai_ext.data.readers.dicom.frames import Frame
from monai_ext.data.readers.dicom.headers import Header

ORIENTATION_TOLERANCE = 1e-3  # of a direction cosine
PIXEL_SPACING_TOLERANCE = 1e-3  # relative
REPEATED_POSITION_MM = 1e-3
# Scanners round positions, some to 0.1 mm.
SLICE_TOLERANCE = 0.1  # in slices
SHIFT_TOLERANCE = 0.5  # in pixels
MAX_TILT_DEGREES = 60


class StackError(ValueError):
    """The frames do not form a volume. The message states the cause, without a path."""


@dataclass(frozen=True, eq=False)
class Stack:
    """The frames of an image in slice order, and its grid.

    Attributes:
        sources: the file and the zero-based frame index of each frame.
        affine: the affine from the grid to LPS.
        size: the size of the grid: columns, rows and slices.
        origins: the grid coordinates of each frame's first pixel, (frames, 3).
        has_spacing: False for a cine loop and for an image without a pixel size, whose `affine` is the identity.
    """

    sources: list[tuple[Header, int]]
    affine: np.ndarray
    size: tuple[int, ...]
    origins: np.ndarray
    has_spacing: bool = True

    @property
    def frames(self) -> list[Frame]:
        """The frames in slice order."""
        return [header.frames[index] for header, index in self.sources]

    @property
    def is_resampled(self) -> bool:
        """Whether the slices of the grid differ from the frames, due to a gantry tilt or a varying slice thickness."""
        return not np.array_equal(self.origins, _build_regular_origins(self.size[2]))

    def find_nearest_frames(self) -> np.ndarray:
        """Find the index of the frame that is nearest to each slice of the grid."""
        positions = self.origins[:, 2]
        return np.searchsorted((positions[1:] + positions[:-1]) / 2, np.arange(self.size[2]))


def build_stack(headers: Sequence[Header]) -> Stack:
    """Build the stack of the image files `headers`, or raise `StackError`."""
    if any("MOSAIC" in header.image_type for header in headers):
        raise StackError("slices are tiled as a Siemens mosaic; convert the series with dcm2niix")
    sources = [(header, index) for header in headers for index in range(len(header.frames))]
    frames = [header.frames[index] for header, index in sources]
    formats = {
        tuple(header.pixel_options[key] for key in ("columns", "rows", "samples_per_pixel")) for header in headers
    }
    if len(formats) > 1:
        raise StackError(
            f"slices differ in size: {' and '.join(sorted(f'{x} x {y} x {n}' for x, y, n in formats)[:2])}"
        )
    size = (*formats.pop()[:2], len(frames))
    if len(frames) > 1 and all(frame.has_geometry for frame in frames):
        return _build_volume_stack(sources, frames, size)
    if len(headers) > 1 or (len(frames) > 1 and any(frame.has_geometry for frame in frames)):
        raise StackError("images lack ImagePositionPatient, ImageOrientationPatient or PixelSpacing")
    has_spacing = len(frames) == 1 and bool(frames[0].pixel_spacing)
    affine = frames[0].build_affine(abs(frames[0].slice_spacing) or frames[0].thickness or 1.0)
    return Stack(sources, affine if has_spacing else np.eye(4), size, _build_regular_origins(len(frames)), has_spacing)


def _build_regular_origins(count: int) -> np.ndarray:
    return np.outer(np.arange(count), [0.0, 0.0, 1.0])


def _build_volume_stack(sources: list[tuple[Header, int]], frames: list[Frame], size: tuple[int, ...]) -> Stack:
    check_parallel_frames(frames)
    affine, positions = frames[0].build_affine(), np.array([frame.position for frame in frames])
    if not (np.isfinite(affine).all() and np.isfinite(positions).all() and np.linalg.det(affine) > 0):
        raise StackError("ImagePositionPatient, ImageOrientationPatient or PixelSpacing is invalid")
    order = np.argsort(positions @ affine[:3, 2], kind="stable")
    affine[:3, 3] = positions[order[0]]
    origins = np.linalg.solve(affine[:3, :3], (positions[order] - affine[:3, 3]).T).T
    distances = origins[:, 2].copy()
    if repeat_count := int((np.diff(distances) < REPEATED_POSITION_MM).sum()):
        raise StackError(
            f"slice positions are repeated: {len(frames)} images at {len(frames) - repeat_count} positions, as for "
            "several time points, echoes or b-values; export one of them, or convert the series with dcm2niix"
        )
    spacing = distances[-1] / (len(frames) - 1)
    if np.abs(distances / spacing - np.arange(len(frames))).max() <= SLICE_TOLERANCE:
        origins[:, 2] = np.arange(len(frames))
    else:
        spacing = _choose_slice_spacing(distances, np.array([frames[index].thickness for index in order]))
        origins[:, 2] /= spacing
    if np.abs(origins[:, :2]).max() <= SHIFT_TOLERANCE:
        origins[:, :2] = 0
    shear_mm = np.linalg.norm(np.ptp(origins[:, :2], axis=0) * frames[0].pixel_spacing[::-1])
    if (tilt := np.degrees(np.arctan2(shear_mm, distances[-1]))) > MAX_TILT_DEGREES:
        raise StackError(f"slices are sheared by {tilt:.0f} degrees; the maximum gantry tilt is {MAX_TILT_DEGREES}")
    affine[:3, 2] *= spacing
    start = np.floor(origins.min(axis=0) + 0.5)
    affine[:3, 3] += affine[:3, :3] @ start
    origins -= start
    grid_size = np.floor(origins.max(axis=0) + 0.5).astype(int) + np.array([*size[:2], 1])
    return Stack([sources[index] for index in order], affine, tuple(grid_size.tolist()), origins)


def check_parallel_frames(frames: Sequence[Frame]) -> None:
    """Raise `StackError` unless all `frames` have the same orientation and pixel spacing."""
    orientations, spacings = np.array([f.orientation for f in frames]), np.array([f.pixel_spacing for f in frames])
    if np.ptp(orientations, axis=0).max() > ORIENTATION_TOLERANCE:
        raise StackError("slices have mixed orientations (ImageOrientationPatient); export each stack separately")
    if (np.ptp(spacings, axis=0) > PIXEL_SPACING_TOLERANCE * spacings[0]).any():
        raise StackError(f"slices differ in PixelSpacing: {spacings.min():.4g} to {spacings.max():.4g} mm")


def _choose_slice_spacing(distances: np.ndarray, thicknesses: np.ndarray) -> float:
    """Return the spacing of the thinnest slices if the thickness varies, as in head CT, and no slice is missing."""
    steps = np.diff(distances)
    has_gap = steps > (1 + SLICE_TOLERANCE) * np.maximum(thicknesses[:-1], thicknesses[1:])
    if has_gap.any() or thicknesses.max() <= (1 + SLICE_TOLERANCE) * thicknesses.min():
        raise StackError(
            f"slice spacing is not uniform: {steps.min():.3g} to {steps.max():.3g} mm; "
            f"slices may be missing after slice {steps.argmax() + 1} of {len(distances)}"
        )
    is_thinnest = thicknesses == thicknesses.min()
    return float(np.median(steps[is_thinnest[:-1] | is_thinnest[1:]]))
