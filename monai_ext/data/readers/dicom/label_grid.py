"""Map the planes of a SEG or RTSTRUCT to the slices of an image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monai_ext.data.readers.dicom.headers import Header
from monai_ext.data.readers.dicom.stack import Stack
from monai_ext.data.readers.dicom.volume import open_stack
from monai_ext.data.readers.mask_geometry import has_position
from monai_ext.data.readers.scans import Scan
from monai_ext.data.readers.segments import Color, Segment
from monai_ext.data.readers.volumes import LPS_TO_RAS
from monai_ext.utils.errors import InputError

# In slices.
SAME_PLANE_TOLERANCE = 0.05
ON_SLICE_TOLERANCE = 0.25
PARALLEL_TOLERANCE = 0.5


@dataclass(frozen=True)
class Patch:
    """A 2D mask that fills the image's `slices`. `start` is its offset along the other two axes, in their order."""

    slices: range
    start: Sequence[int] | np.ndarray
    mask: np.ndarray


class LabelGrid:
    """The grid of `image`, onto which the label file `header` is read.

    Attributes:
        size: the image's size.
        stack: the image's frames if it is DICOM, and otherwise None.
        to_index: the affine from LPS in mm to the image's indices, or None if the image has no position.
        is_other_series: whether the label was drawn on another series in the image's frame of reference.
    """

    def __init__(self, header: Header, image: Scan) -> None:
        self.path, self.image_path, self.size = header.path, image.path, image.values.shape[1:]
        self.stack: Stack | None = None
        self.to_index: np.ndarray | None = None
        self.is_other_series = False
        if "series_uid" in image.grid:
            self.stack = open_stack(image.path, image.grid["series_uid"] or None)
            self._check_source(header, self.stack.sources[0][0])
        if has_position(image) and image.grid.get("has_patient_position", True):
            mm_per_unit = image.grid.get("mm_per_unit") or 1
            self.to_index = np.linalg.inv(np.diag([*[mm_per_unit] * 3, 1]) @ LPS_TO_RAS @ image.affine)

    def _check_source(self, label: Header, image: Header) -> None:
        if image.series_uid in label.referenced_series:
            return
        self.is_other_series = bool(label.referenced_series)
        if label.patient_id and image.patient_id and label.patient_id != image.patient_id:
            raise InputError(f"{self.path}: has another PatientID than {self.image_path}")
        frames_of_reference = (label.frame_of_reference_uid, image.frame_of_reference_uid)
        if frames_of_reference[0] != frames_of_reference[1] if all(frames_of_reference) else self.is_other_series:
            raise InputError(
                f"{self.path}: was drawn on another series than {self.image_path}, in another frame of reference"
            )

    def get_index_affine(self) -> np.ndarray:
        """Return `to_index`, or raise `InputError` if there is none."""
        if self.to_index is None:
            raise InputError(f"{self.path}: has patient coordinates, but {self.image_path} has no position")
        return self.to_index

    def find_slice_axis(self, extents: np.ndarray) -> int:
        """Return the image axis along which the label's planes are flat, given their largest extents in voxels."""
        if (flat_axes := np.flatnonzero(extents <= PARALLEL_TOLERANCE)).size == 0:
            raise InputError(
                f"{self.path}: its planes are oblique to the slices of {self.image_path}; "
                "use the series on which it was drawn"
            )
        return int(flat_axes[-1])

    def assign_slices(self, positions: np.ndarray, axis: int, thickness: float, is_same_grid: bool) -> list[range]:
        """Return the slices that each plane fills. `positions` and the planes' `thickness`, or 0, are in slices.

        Planes of the image's own grid fill one slice each, because writers disagree on the thickness that they state.
        """
        starts = np.rint(positions)
        if self.stack and axis == 2 and (frames := _match_frames(positions, self.stack)) is not None:
            nearest_frames = self.stack.find_nearest_frames()
            starts, stops = nearest_frames.searchsorted(frames), nearest_frames.searchsorted(frames, "right")
        elif is_same_grid and np.abs(positions - starts).max() <= ON_SLICE_TOLERANCE:
            stops = starts + 1
        else:
            gaps = np.diff(np.sort(positions))
            gaps = gaps[gaps > SAME_PLANE_TOLERANCE]
            thickness = min(filter(None, [thickness, np.median(gaps) if gaps.size else 0]), default=1)
            starts, stops = (np.ceil(positions + sign * thickness / 2 - 0.01) for sign in (-1, 1))
        bounds = np.clip([starts, stops], 0, self.size[axis]).astype(int)
        return [range(start, stop) for start, stop in bounds.T]

    def clip_box(self, points: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the shape of the box of pixels around the in-plane `points`, within the image."""
        size = np.delete(self.size, axis)
        start = np.clip(np.floor(points.min(axis=0)), 0, size).astype(int)
        return start, np.clip(np.ceil(points.max(axis=0)) + 1, 0, size).astype(int) - start

    def check_overlap(self, segments: Sequence[Segment]) -> None:
        """Reject a nonempty label file whose `segments` are all empty on this grid."""
        if not any(segment.mask.size for segment in segments):
            raise InputError(f"{self.path}: all segments lie outside {self.image_path}; it belongs to another image")


def _match_frames(positions: np.ndarray, stack: Stack) -> np.ndarray | None:
    """Return the index of the frame at each position if `stack` is resampled and all are on a frame, or else None."""
    frame_positions = stack.origins[:, 2]
    frames = np.searchsorted((frame_positions[1:] + frame_positions[:-1]) / 2, positions)
    return frames if stack.is_resampled and np.abs(frame_positions[frames] - positions).max() < 0.1 else None


def build_segment(name: str, value: int, color: Color | None, patches: Sequence[Patch], axis: int) -> Segment:
    """Build the union of `patches`, whose slices are along `axis`."""
    if not (patches := [patch for patch in patches if patch.slices and patch.mask.any()]):
        return Segment.from_mask(name, value, color, np.zeros((0, 0, 0), bool))
    starts = np.array([[patch.slices.start, *patch.start] for patch in patches])
    stops = starts + [[len(patch.slices), *patch.mask.shape] for patch in patches]
    origin = starts.min(axis=0)
    mask = np.zeros(stops.max(axis=0) - origin, bool)
    for patch, start, stop in zip(patches, starts - origin, stops - origin, strict=True):
        mask[tuple(map(slice, start, stop))] |= patch.mask
    offset = np.insert(origin[1:], axis, origin[0]).tolist()
    return Segment.from_mask(name, value, color, np.moveaxis(mask, 0, axis), offset)
