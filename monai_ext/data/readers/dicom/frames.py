"""Read the position, spacing and rescaling of each frame, wherever the file's SOP class stores them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydicom import Dataset
from pydicom.multival import MultiValue

Vector = tuple[float, ...]

AXIAL_ORIENTATION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
TIME_TAGS = (0x00181063, 0x00181065)  # FrameTime and FrameTimeVector
REGION_UNIT_CM = 3
FUNCTIONAL_GROUPS = {
    "position": (
        ("PlanePositionSequence", "ImagePositionPatient"),
        ("PlanePositionVolumeSequence", "ImagePositionVolume"),
    ),
    "orientation": (
        ("PlaneOrientationSequence", "ImageOrientationPatient"),
        ("PlaneOrientationVolumeSequence", "ImageOrientationVolume"),
    ),
    "pixel_spacing": (("PixelMeasuresSequence", "PixelSpacing"),),
    "thickness": (("PixelMeasuresSequence", "SliceThickness"),),
    "slice_spacing": (("PixelMeasuresSequence", "SpacingBetweenSlices"),),
    "slope": (("PixelValueTransformationSequence", "RescaleSlope"),),
    "intercept": (("PixelValueTransformationSequence", "RescaleIntercept"),),
}


@dataclass(frozen=True, slots=True)
class Frame:
    """One image plane. Lengths are in mm, coordinates are LPS, and a missing attribute is empty or 0.

    Attributes:
        position: the center of the first pixel.
        orientation: the direction of increasing column index, then that of increasing row index.
        pixel_spacing: the distance between rows, then between columns.
    """

    position: Vector = ()
    orientation: Vector = ()
    pixel_spacing: Vector = ()
    thickness: float = 0.0
    slice_spacing: float = 0.0
    slope: float = 1.0
    intercept: float = 0.0

    @property
    def has_geometry(self) -> bool:
        """Whether the frame has a location in the patient coordinate system."""
        return len(self.position) == 3 and len(self.orientation) == 6 and len(self.pixel_spacing) == 2

    def build_affine(self, slice_spacing: float = 1.0) -> np.ndarray:
        """Build the affine from (column, row, slice) to LPS. Missing attributes get ITK's defaults."""
        directions = np.reshape(self.orientation if len(self.orientation) == 6 else AXIAL_ORIENTATION, (2, 3))
        directions = np.vstack([directions, np.cross(*directions)])
        lengths = np.linalg.norm(directions, axis=1)
        affine = np.eye(4)
        affine[:3, :3] = (
            directions.T / np.maximum(lengths, 1e-9) * [*(self.pixel_spacing or (1, 1))[::-1], slice_spacing]
        )
        affine[:3, 3] = self.position if len(self.position) == 3 else 0
        return affine


def read_frames(dataset: Dataset, frame_count: int) -> tuple[Frame, ...]:
    """Read the `frame_count` frames of `dataset`, in stored order."""
    location = (dataset.get("DetectorInformationSequence") or [dataset])[0]  # nuclear medicine nests the position
    frame = Frame(
        position=get_numbers(location, "ImagePositionPatient"),
        orientation=get_numbers(location, "ImageOrientationPatient"),
        pixel_spacing=_read_pixel_spacing(dataset),
        thickness=_get_number(dataset, "SliceThickness"),
        slice_spacing=_get_number(dataset, "SpacingBetweenSlices"),
        slope=_get_number(dataset, "RescaleSlope") or _get_number(dataset, "DoseGridScaling") or 1.0,
        intercept=_get_number(dataset, "RescaleIntercept"),
    )
    for shared_groups in dataset.get("SharedFunctionalGroupsSequence") or ():
        frame = _apply_functional_groups(frame, shared_groups)
    if per_frame_groups := dataset.get("PerFrameFunctionalGroupsSequence"):
        if len(per_frame_groups) != frame_count:
            raise ValueError(f"expected functional groups for {frame_count} frames, got {len(per_frame_groups)}")
        return tuple(_apply_functional_groups(frame, groups) for groups in per_frame_groups)
    return (frame,) if frame_count == 1 else _repeat_frame(dataset, frame, frame_count)


def _apply_functional_groups(frame: Frame, groups: Dataset) -> Frame:
    changes: dict = {}
    for name, sources in FUNCTIONAL_GROUPS.items():
        for sequence, keyword in sources:
            if (items := groups.get(sequence)) and (numbers := get_numbers(items[0], keyword)):
                changes.setdefault(name, numbers if isinstance(getattr(frame, name), tuple) else numbers[0])
    return replace(frame, **changes)


def _repeat_frame(dataset: Dataset, frame: Frame, frame_count: int) -> tuple[Frame, ...]:
    """Derive the frames of a file without per-frame groups. They have positions only if they are slices."""
    is_temporal = any(tag in dataset for tag in TIME_TAGS)
    is_projection = dataset.get("Modality") == "NM" and "SliceVector" not in dataset
    offsets: Sequence[float] = get_numbers(dataset, "GridFrameOffsetVector") or get_numbers(
        dataset, "SliceLocationVector"
    )
    if not offsets and frame.slice_spacing and not is_temporal and not is_projection:
        indices = get_numbers(dataset, "SliceVector") or range(frame_count)
        offsets = [index * frame.slice_spacing for index in indices]
    if len(offsets) != frame_count:
        return (replace(frame, position=()),) * frame_count
    normal, origin = frame.build_affine()[:3, 2:].T
    frame = replace(frame, orientation=frame.orientation or AXIAL_ORIENTATION)
    return tuple(replace(frame, position=tuple(origin + (offset - offsets[0]) * normal)) for offset in offsets)


def _read_pixel_spacing(dataset: Dataset) -> Vector:
    for keyword in ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "ImagePlanePixelSpacing"):
        if len(spacing := get_numbers(dataset, keyword)) == 2 and min(spacing) > 0:
            return spacing
    spacings = {
        (10 * abs(region.PhysicalDeltaY), 10 * abs(region.PhysicalDeltaX))
        for region in dataset.get("SequenceOfUltrasoundRegions") or ()
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == REGION_UNIT_CM
    }
    return spacings.pop() if len(spacings) == 1 and min(*spacings) > 0 else ()


def get_numbers(dataset: Dataset, keyword: str) -> Vector:
    """Return the values of the numeric attribute `keyword`, or an empty tuple if it is missing or has empty values."""
    value = dataset.get(keyword)
    values = value if isinstance(value, MultiValue | list) else [value]
    return () if any(item is None or item == "" for item in values) else tuple(map(float, values))


def _get_number(dataset: Dataset, keyword: str) -> float:
    return (get_numbers(dataset, keyword) or (0.0,))[0]
