"""Read the segments of a 3D Slicer segmentation (``.seg.nrrd``) onto the grid of its image."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_ext.data.readers.mask_geometry import MAX_SHIFT, convert_mask_affine, has_position
from monai_ext.data.readers.mask_values import convert_to_integers, count_values, format_mask_value
from monai_ext.data.readers.scans import Scan, decode_scan
from monai_ext.data.readers.segments import Color, Segment
from monai_ext.utils.errors import InputError, reading

NRRD_EXTENSIONS = (".nrrd", ".nhdr")
MAX_HEADER_LINES = 100_000
MAX_OUTSIDE_FRACTION = 0.1
MAX_FIND_OBJECTS_VALUE = 2**16


def read_slicer_fields(path: Path) -> dict[str, str]:
    """Read the ``Segment...:=`` fields of a NRRD header; there are none in any other file.

    pynrrd would drop the non-ASCII characters of segment names.
    """
    if path.suffix.lower() not in NRRD_EXTENSIONS:
        return {}
    with reading(path, "a mask"), path.open("rb") as file:
        lines = itertools.takewhile(bytes.strip, itertools.islice(file, MAX_HEADER_LINES))
        matches = [re.match(rb"(Segment(?:\d+|ation)_\w+):=(.*)", line) for line in lines]
    return {match[1].decode(): _decode_field(match[2]) for match in matches if match}


def _decode_field(content: bytes) -> str:
    try:
        text = content.decode()
    except UnicodeDecodeError:  # Slicer 4 wrote Latin-1
        text = content.decode("latin-1")
    return re.sub(r"\\([n\\])", lambda match: " " if match[1] == "n" else "\\", text).strip()


def read_slicer_segments(path: Path, image: Scan, fields: Mapping[str, str]) -> list[Segment]:
    """Read the segments that the header `fields` of `path` describe, on the grid of `image`."""
    mask = decode_scan(path)
    if mask.values.size == 1:  # Slicer's placeholder for a segmentation without voxels
        return []
    is_fractional = "Fractional labelmap" in (
        fields.get(f"Segmentation_{key}Representation") for key in ("Source", "Master")
    )
    layers = (mask.values > 0).view(np.uint8) if is_fractional else convert_to_integers(mask.values, path)
    with reading(path, "a Slicer segmentation"):
        segments = _split_layers(path, layers, fields)
    return _map_to_image(segments, mask, image)


def _split_layers(path: Path, layers: np.ndarray, fields: Mapping[str, str]) -> list[Segment]:
    entries: dict[int, dict[str, str]] = defaultdict(dict)
    for key, text in fields.items():
        if match := re.fullmatch(r"Segment(\d+)_(\w+)", key):
            entries[int(match[1])][match[2]] = text
    boxes = [_find_value_boxes(layer) for layer in layers]
    undeclared = {(layer, value) for layer, layer_boxes in enumerate(boxes) for value in layer_boxes}
    segments = []

    def crop_segment(name: str, color: Color | None, layer: int, value: int) -> Segment:
        box = boxes[layer].get(value, (slice(0, 0),) * 3)
        return Segment(name, value, color, layers[layer][box] == value, tuple(bounds.start for bounds in box))

    for index, entry in sorted(entries.items()):
        # Before Slicer 4.11, each segment had its own layer, and the header named neither layer nor value.
        layer = int(entry.get("Layer", 0 if "LabelValue" in entry or len(layers) == 1 else index))
        if not 0 <= layer < len(layers):
            raise InputError(f"{path}: segment {index} is in layer {layer}, but the file has {len(layers)} layers")
        if "LabelValue" in entry:
            values = [int(entry["LabelValue"])]
        else:
            values = [index + 1] if len(layers) < len(entries) else list(boxes[layer]) or [1]
        name = entry.get("Name") or entry.get("ID") or f"Segment_{index + 1}"
        segments += [crop_segment(name, _parse_color(entry.get("Color")), layer, value) for value in values]
        undeclared -= {(layer, value) for value in values}
    return segments + [
        crop_segment(f"label_{format_mask_value(value)}", None, layer, value) for layer, value in sorted(undeclared)
    ]


def _find_value_boxes(layer: np.ndarray) -> dict[int, tuple[slice, ...]]:
    if layer.max() > MAX_FIND_OBJECTS_VALUE:  # find_objects allocates a list of that length
        return dict.fromkeys(count_values(layer), tuple(slice(0, length) for length in layer.shape))
    # The file stores the first axis fastest, so the transposed array is scanned in memory order.
    return {value: box[::-1] for value, box in enumerate(ndimage.find_objects(layer.T), 1) if box}


def _parse_color(text: str | None) -> Color | None:
    if not text:
        return None
    red, green, blue = (round(255 * min(max(float(part), 0), 1)) for part in text.split()[:3])
    return red, green, blue


def _map_to_image(segments: list[Segment], mask: Scan, image: Scan) -> list[Segment]:
    """Slicer crops a segmentation to its segments, and may store it at a finer spacing than the image's."""
    size, mask_affine = image.values.shape[1:], np.asarray(mask.affine)
    grid_size = (size[1], size[0], 1) if len(size) == 2 else size
    to_image = np.eye(4)
    if has_position(image) and image.grid.get("has_patient_position", True):
        to_image = np.linalg.solve(np.asarray(image.affine), convert_mask_affine(image, mask))
    elif mask.values.shape[1:] != grid_size:  # Slicer loads an image without a position at the origin
        to_image[:3, 3] = np.linalg.solve(mask_affine[:3, :3], mask_affine[:3, 3])
    rounded = to_image.round()
    drift = np.abs(to_image - rounded)[:3, :3] @ mask.values.shape[1:]
    if drift.max() <= MAX_SHIFT and np.abs(rounded[:3, :3]).sum() == 3:  # the same voxels, in any axis order
        if (shift := np.abs(to_image - rounded)[:3, 3].max()) > MAX_SHIFT:
            raise InputError(f"{mask.path}: mask is offset by {shift:.1f} voxels from the grid of {image.path}")
        to_image = rounded
    _check_inside_image(segments, to_image, grid_size, mask.path, image.path)
    resampled = [_resample_segment(segment, to_image, grid_size) for segment in segments]
    if len(size) == 3:
        return resampled
    return [Segment(part.name, part.value, part.color, part.mask.any(2).T, part.offset[1::-1]) for part in resampled]


def _compute_bounds(segment: Segment, to_image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the range of image indices whose voxel centers may lie in the box of `segment`."""
    corners = np.array(list(np.ndindex(2, 2, 2))) * segment.mask.shape + segment.offset - 0.5
    positions = corners @ to_image[:3, :3].T + to_image[:3, 3]
    return np.ceil(positions.min(0)).astype(int), np.floor(positions.max(0)).astype(int) + 1


def _check_inside_image(
    segments: list[Segment], to_image: np.ndarray, size: tuple[int, ...], path: Path, image_path: Path
) -> None:
    outside_count = 0.0
    for segment in (segment for segment in segments if segment.voxel_count):
        start, stop = _compute_bounds(segment, to_image)
        if (start < 0).any() or (stop > size).any():
            flat_indices = np.flatnonzero(segment.mask)[:: 1 + segment.voxel_count // 2**16]
            voxels = np.transpose(np.unravel_index(flat_indices, segment.mask.shape)) + segment.offset
            positions = voxels @ to_image[:3, :3].T + to_image[:3, 3] + 0.5
            outside_count += segment.voxel_count * ((positions < 0) | (positions > size)).any(1).mean()
    if outside_count > MAX_OUTSIDE_FRACTION * (total := sum(segment.voxel_count for segment in segments)):
        raise InputError(
            f"{path}: {outside_count / total:.0%} of the segments' voxels lie outside {image_path}; "
            "expected a segmentation of that image"
        )


def _resample_segment(segment: Segment, to_image: np.ndarray, size: tuple[int, ...]) -> Segment:
    start, stop = (bound.clip(0, size) for bound in _compute_bounds(segment, to_image))
    if not segment.voxel_count or (start >= stop).any():
        return Segment(segment.name, segment.value, segment.color, np.zeros((0, 0, 0), bool), (0, 0, 0))
    to_mask = np.linalg.inv(to_image)
    offset = to_mask[:3, :3] @ start + to_mask[:3, 3] - segment.offset
    if np.array_equal(to_mask[:3, :3], np.eye(3)):
        first = offset.round().astype(int)
        values = segment.mask[tuple(map(slice, first, first + stop - start))]
    else:
        values = ndimage.affine_transform(
            segment.mask, to_mask[:3, :3], offset, tuple(stop - start), order=0, mode="grid-constant"
        )
    return Segment(segment.name, segment.value, segment.color, values, tuple(start.tolist()))
