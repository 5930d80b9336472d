"""Named segments, as 3D Slicer, DICOM-SEG, RTSTRUCT and one-file-per-class masks store them."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from monai_ext.ops.components import find_bounding_box
from monai_ext.utils.errors import InputError

__all__ = ["Segment"]

Color = tuple[int, int, int]
Selection = str | Sequence[str] | Mapping[str, str | Sequence[str]]


@dataclass(frozen=True, eq=False)
class Segment:
    """One named structure on the grid of an image. Segments may overlap.

    Attributes:
        name: the name that identifies the structure across cases.
        value: the file's number for it (label value, segment number or ROI number), which may differ between files.
        color: the sRGB display color, from 0 to 255, or None.
        mask: the boolean mask, cropped to a box. Its axes are those of ``Scan.values[0]``. It has size 0 for an empty
            segment.
        offset: the image index of ``mask[0, 0, 0]``. The box must lie inside the image.
    """

    name: str
    value: int
    color: Color | None
    mask: np.ndarray
    offset: tuple[int, ...]

    @classmethod
    def from_mask(
        cls,
        name: str,
        value: int,
        color: Color | None,
        mask: np.ndarray,
        offset: Sequence[int] | np.ndarray | None = None,
    ) -> "Segment":
        """Crop the boolean `mask`, whose first voxel is at the image index `offset`, to its bounding box."""
        box = find_bounding_box(mask) if mask.any() else (slice(0, 0),) * mask.ndim
        origin = [0] * mask.ndim if offset is None else offset
        starts = tuple(int(start + bounds.start) for start, bounds in zip(origin, box, strict=True))
        return cls(name, value, color, mask[box].astype(bool), starts)

    @property
    def box(self) -> tuple[slice, ...]:
        """The index of `mask` in an array of the image's size."""
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.mask.shape, strict=True))

    @cached_property
    def voxel_count(self) -> int:
        """The number of voxels in the segment."""
        return int(np.count_nonzero(self.mask))


def normalize_segment_name(name: object) -> str:
    """Return the form in which names are compared: ``Parotid_L`` equals ``parotid l``, but ``ER+`` is not ``ER-``."""
    return re.sub(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", " ", str(name)).strip().casefold()


def parse_selection(selection: Selection) -> dict[str, list[str]]:
    """Convert the ``segments`` setting to the name patterns of each class."""
    if isinstance(selection, str):
        selection = [selection]
    if not (selection and isinstance(selection, Mapping | list | tuple)):
        raise InputError(f"segments must list segment names, or map class names to such lists, got {selection!r}")
    entries = selection.items() if isinstance(selection, Mapping) else ((name, name) for name in selection)
    return {str(key): list(map(str, names if isinstance(names, list | tuple) else [names])) for key, names in entries}


def select_segments(segments: Sequence[Segment], selection: Selection | None) -> list[Segment]:
    """Keep the segments that `selection` matches, renamed to their class. ``*`` matches any text.

    None selects every segment except one named ``background``, which tools such as Grow from Seeds require.
    """
    if selection is None:
        return [segment for segment in segments if normalize_segment_name(segment.name) != "background"]
    patterns = [
        (class_name, ".*".join(map(re.escape, normalize_segment_name(name).split("*"))))
        for class_name, names in parse_selection(selection).items()
        for name in names
    ]
    selected = []
    for segment in segments:
        name = normalize_segment_name(segment.name)
        if class_names := [class_name for class_name, pattern in patterns if re.fullmatch(pattern, name)]:
            selected.append(replace(segment, name=class_names[0]))
    return selected


def unite_segments_by_name(segments: Sequence[Segment]) -> list[Segment]:
    """Replace the segments that share a name with their union."""
    groups: dict[str, list[Segment]] = {}
    for segment in segments:
        groups.setdefault(normalize_segment_name(segment.name), []).append(segment)
    return [_unite_segments(group) for group in groups.values()]


def _unite_segments(segments: Sequence[Segment]) -> Segment:
    parts = [segment for segment in segments if segment.voxel_count]
    if len(parts) < 2:
        return (parts or segments)[0]
    start = np.min([part.offset for part in parts], axis=0)
    mask = np.zeros(np.max([np.add(part.offset, part.mask.shape) for part in parts], axis=0) - start, bool)
    for part in parts:
        mask[replace(part, offset=tuple(part.offset - start)).box] |= part.mask
    return replace(parts[0], mask=mask, offset=tuple(start.tolist()))


def paint_segments(segments: Sequence[Segment], values: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """Build a label map of `size` in which each segment has its entry of `values`.

    Where segments overlap, the smaller one takes precedence, so a nested structure is never hidden.
    """
    result = np.zeros(size, np.min_scalar_type(max(values, default=0)))
    pairs = zip(segments, values, strict=True)
    for segment, value in sorted(pairs, key=lambda pair: (-pair[0].voxel_count, normalize_segment_name(pair[0].name))):
        np.copyto(result[segment.box], value, casting="unsafe", where=segment.mask)
    return result


def count_overlaps(segments: Sequence[Segment]) -> list[dict[int, int]]:
    """For each segment, count the voxels that it shares with each other one, by index in `segments`."""
    overlaps: list[dict[int, int]] = [{} for _ in segments]
    for (first_index, first), (second_index, second) in itertools.combinations(enumerate(segments), 2):
        axes = zip(first.box, second.box, strict=True)
        bounds = [(max(one.start, other.start), min(one.stop, other.stop)) for one, other in axes]
        if any(start >= stop for start, stop in bounds):
            continue
        if count := int(np.count_nonzero(_crop_segment(first, bounds) & _crop_segment(second, bounds))):
            overlaps[first_index][second_index] = overlaps[second_index][first_index] = count
    return overlaps


def _crop_segment(segment: Segment, bounds: Sequence[tuple[int, int]]) -> np.ndarray:
    axes = zip(bounds, segment.offset, strict=True)
    return segment.mask[tuple(slice(start - offset, stop - offset) for (start, stop), offset in axes)]
