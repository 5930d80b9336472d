"""Read a case's label, in any supported encoding, as a label map or as named segments."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from monai_ext.data.readers.dicom.labels import check_distinct_segments, find_dicom_label_files, read_dicom_segments
from monai_ext.data.readers.images import TIFF_EXTENSIONS
from monai_ext.data.readers.mask_geometry import align_to_image
from monai_ext.data.readers.mask_values import (
    check_class_regions,
    count_values,
    decode_mask_file,
    decode_mask_values,
    format_mask_value,
    is_soft_binary_mask,
)
from monai_ext.data.readers.scans import Scan, decode_scan, is_volume_file
from monai_ext.data.readers.segments import Segment, paint_segments, unite_segments_by_name
from monai_ext.data.readers.slicer import read_slicer_fields, read_slicer_segments
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

__all__ = ["count_values", "format_mask_value", "read_mask"]

MAX_CLASSES = 64  # of the spectra bundle
STRAY_PIXELS = 16  # of the spectra bundle
BINARY_VALUES = (1, 255, 65535)
LabelSource = StrPath | Sequence[StrPath] | Mapping[str, StrPath]


@dataclass
class LabelMap:
    """One integer value per pixel of an image; 0 is the background.

    Attributes:
        values: the values, without a channel axis.
        palette: for a palette image, the packed color (see `pack_color`) of each index that occurs.
    """

    values: np.ndarray
    palette: dict[int, int] = field(default_factory=dict)

    @cached_property
    def counts(self) -> dict[int, int]:
        """The pixel count of each nonzero value."""
        return count_values(self.values)


def read_mask(path: LabelSource, image: Scan) -> np.ndarray:
    """Read a mask as integer values on the grid of `image`, without a channel axis. 0 is the background.

    JPEG noise and soft edges are thresholded, and a volume stored in another axis order is reoriented to match. Named
    segments keep their numbers, or are numbered from 1 if those repeat; where they overlap, the smaller one is kept.

    Args:
        path: a file, a list of files whose union is the mask, or a dictionary with one file per class name.
        image: the image that the mask belongs to.
    """
    label = read_label(path, image)
    if isinstance(label, LabelMap):
        return label.values
    values = [segment.value for segment in label]
    if len(set(values) - {0}) < len(values):
        label = unite_segments_by_name(label)
        values = list(range(1, len(label) + 1))
    return paint_segments(label, values, image.values.shape[1:])


def read_label(source: LabelSource, image: Scan) -> LabelMap | list[Segment]:
    """Read the label `source` (see `read_mask`) on the grid of `image`, keeping any names, colors and overlaps."""
    if isinstance(source, Mapping):
        return [
            Segment.from_mask(name, value, None, read_mask(source[name], image) != 0)
            for value, name in enumerate(sorted(source), 1)
        ]
    if isinstance(source, list | tuple):
        return _unite_labels([read_label(path, image) for path in source], source)
    path = Path(str(source))
    if dicom_paths := find_dicom_label_files(path):
        check_distinct_segments(dicom_paths)
        return [segment for dicom_path in dicom_paths for segment in read_dicom_segments(dicom_path, image)]
    if fields := read_slicer_fields(path):
        return read_slicer_segments(path, image, fields)
    mask = decode_mask_file(path)
    if (segments := _split_one_hot_channels(mask, image)) is not None:
        return segments
    return _decode_label_map(mask, image)


def list_label_files(source: LabelSource) -> list[Path]:
    """List the files of the label `source`."""
    if isinstance(source, Mapping):
        source = list(source.values())
    if isinstance(source, list | tuple):
        return [path for part in source for path in list_label_files(part)]
    return [Path(str(source))]


def are_one_class(values: set, masks: Iterable[Iterable], binary: Iterable) -> bool:
    """Return whether `values` encode one class, as 0/1 and 0/255 masks do. `binary` lists such foreground values."""
    return values.issubset(binary) and all(len(values.intersection(mask)) <= 1 for mask in masks)


def _decode_label_map(mask: Scan, image: Scan) -> LabelMap:
    path, values, palette = mask.path, decode_mask_values(mask), {}
    if not mask.grid and mask.values.dtype == np.uint8 and is_soft_binary_mask(values, path):
        values = np.where(values >= 128, np.uint8(255), np.uint8(0))
    elif not is_volume_file(path) and len(mask.values) > 1:
        # A palette's indices are the classes, unless a PNG optimizer moved the background from index 0.
        indexed = decode_scan(path, palette_indices=True).values
        if len(indexed) == 1 and not indexed[0][values == 0].any():
            indices, positions = np.unique(indexed[0], return_index=True)
            palette = dict(zip(indices.tolist(), values.ravel()[positions].tolist(), strict=True))
            values = indexed[0]
    label = LabelMap(align_to_image(image, mask, values), palette)
    check_class_regions(label.values, label.counts, path)
    return label


def _unite_labels(labels: Sequence[LabelMap | list[Segment]], paths: Sequence[StrPath]) -> LabelMap | list[Segment]:
    label_maps = [label for label in labels if isinstance(label, LabelMap)]
    if not label_maps:
        return [segment for label in labels if isinstance(label, list) for segment in label]
    if len(label_maps) < len(labels):
        raise InputError(f"{paths[0]}: the masks of one image must all have segment names, or none of them")
    values = np.maximum.reduce([label.values for label in label_maps])
    counts = [label.counts for label in label_maps]
    if are_one_class(present := set().union(*counts), counts, BINARY_VALUES) and len(present) > 1:
        return LabelMap((values != 0) * values.max())
    return LabelMap(values, {index: color for label in label_maps for index, color in label.palette.items()})


def _split_one_hot_channels(mask: Scan, image: Scan) -> list[Segment] | None:
    """Return a segment per foreground channel, or None unless `mask` has several binary channels that are no colors."""
    channels, is_tiff = mask.values, mask.path.suffix.lower() in TIFF_EXTENSIONS
    may_be_color = len(channels) <= 4 and mask.grid.get("components", True)
    if image.values.ndim == 3 and is_tiff and channels.ndim == 4 and len(channels) == 1:
        channels, may_be_color = channels[0].T, False  # one page per class
    if len(channels) == 1:
        return None
    maximum = channels.max()
    if maximum not in ((0, 1) if may_be_color else (0, *BINARY_VALUES)):
        return None
    if any(((channel != 0) & (channel != maximum)).any() for channel in channels):
        return None
    if may_be_color and len(channels) > 2 and not mask.grid and (channels[:3] == channels[0]).all():
        return None  # a gray mask saved as RGB
    foreground, has_background_channel = list(channels), channels.any(0).all()
    if not (has_background_channel or mask.grid or is_tiff):
        return None  # class numbers in one color channel
    if has_background_channel:
        corners = channels[:, *(slice(None, None, max(1, length - 1)) for length in channels.shape[1:])]
        background = -1 if mask.grid and corners[-1].all() and not corners[0].any() else 0
        foreground.pop(background)
    return [
        Segment.from_mask(f"label_{value}", value, None, align_to_image(image, mask, channel) != 0)
        for value, channel in enumerate(foreground, 1)
    ]
