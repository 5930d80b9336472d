"""Read a binary, fractional or label-map DICOM-SEG onto the grid of an image."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from pydicom import Dataset
from pydicom.pixels import as_pixel_options
from scipy import ndimage

from monai_ext.data.readers.dicom.codecs import create_decoder
from monai_ext.data.readers.dicom.colors import convert_cielab_to_rgb
from monai_ext.data.readers.dicom.frames import Frame, get_numbers, read_frames
from monai_ext.data.readers.dicom.headers import check_pixel_length, get_text
from monai_ext.data.readers.dicom.label_grid import LabelGrid, Patch, build_segment
from monai_ext.data.readers.dicom.stack import check_parallel_frames
from monai_ext.data.readers.integrity import check_size
from monai_ext.data.readers.segments import Segment
from monai_ext.ops.components import find_bounding_box
from monai_ext.utils.errors import InputError

BACKGROUND_CODE = "125040"  # of the coding scheme DCM

# Maps one frame's (rows, columns) mask to the image.
FrameMapper = Callable[[np.ndarray], Patch]


def read_segmentation(dataset: Dataset, grid: LabelGrid) -> list[Segment]:
    """Read every segment of `dataset`. A fractional segment is thresholded at half its maximum value."""
    if "TotalPixelMatrixRows" in dataset:
        raise InputError(f"{grid.path}: is the segmentation of a whole-slide image, not of a scan")
    if "PixelData" not in dataset or not dataset.get("SegmentSequence"):
        raise InputError(f"{grid.path}: file is truncated or corrupt: it has no segments or no pixel data")
    options = as_pixel_options(dataset)
    check_size(grid.path, (dataset.Rows, dataset.Columns))
    is_compressed = dataset.file_meta.TransferSyntaxUID.is_encapsulated
    if error := check_pixel_length(options, len(dataset.PixelData), is_compressed):
        raise InputError(f"{grid.path}: {error}")
    frames = read_frames(dataset, options["number_of_frames"])
    if grid.to_index is not None and all(frame.has_geometry for frame in frames):
        axis, mappers = _map_frames_by_position(frames, (dataset.Columns, dataset.Rows), grid)
    else:
        axis, mappers = 2, _map_frames_by_reference(dataset, len(frames), grid)
    items = {int(item.SegmentNumber): item for item in dataset.SegmentSequence}
    background = _find_background_numbers(dataset)
    patches: dict[int, list[Patch]] = defaultdict(list)
    for index, (map_frame, pixels) in enumerate(zip(mappers, _decode_frames(dataset, options), strict=True)):
        for number, mask in _split_frame(dataset, index, pixels, background):
            if number not in items:
                raise InputError(f"{grid.path}: frame {index + 1} has the undefined segment number {number}")
            patches[number].append(map_frame(mask))
    segments = []
    for number in sorted(items.keys() - background):
        lab = get_numbers(items[number], "RecommendedDisplayCIELabValue")
        name = get_text(items[number], "SegmentLabel") or f"Segment {number}"
        color = convert_cielab_to_rgb(lab) if len(lab) == 3 else None
        segments.append(build_segment(name, number, color, patches.get(number, ()), axis))
    if patches:
        grid.check_overlap(segments)
    return segments


def _find_background_numbers(dataset: Dataset) -> set[int]:
    """Return the values of a label map that are not structures."""
    if dataset.get("SegmentationType") != "LABELMAP":
        return set()
    numbers = {0, *map(int, get_numbers(dataset, "PixelPaddingValue"))}
    for item in dataset.SegmentSequence:
        if any(code.get("CodeValue") == BACKGROUND_CODE for code in item.get("SegmentedPropertyTypeCodeSequence", ())):
            numbers.add(item.SegmentNumber)
        elif dataset.get("PixelPaddingValue") and item.SegmentNumber == 0:
            numbers.remove(0)
    return numbers


def _decode_frames(dataset: Dataset, options: dict) -> Iterator[np.ndarray]:
    syntax, frame_count = dataset.file_meta.TransferSyntaxUID, options["number_of_frames"]
    if dataset.BitsAllocated != 1 or syntax.is_encapsulated:
        yield from (pixels for pixels, _ in create_decoder(syntax).iter_array(dataset, raw=True, **options))
        return
    # pydicom 3.0 drops the last bits of a frame that starts within a byte.
    packed, bit_count = np.frombuffer(dataset.PixelData, np.uint8), dataset.Rows * dataset.Columns
    padded_bytes = math.ceil(bit_count / 8)
    # The standard has no padding between frames, but some writers add it.
    is_padded = len(packed) >= frame_count * padded_bytes > 2 * math.ceil(frame_count * bit_count / 16)
    for index in range(frame_count):
        start, skipped_bits = divmod(index * (8 * padded_bytes if is_padded else bit_count), 8)
        bits = np.unpackbits(packed[start : start + padded_bytes + 1], bitorder="little")
        yield bits[skipped_bits : skipped_bits + bit_count].reshape(dataset.Rows, dataset.Columns)


def _split_frame(
    dataset: Dataset, index: int, pixels: np.ndarray, background: set[int]
) -> list[tuple[int, np.ndarray]]:
    """Return the number and the mask of each segment that occurs in the frame `index`."""
    segmentation_type = dataset.get("SegmentationType")
    if segmentation_type == "LABELMAP":
        return [(number, pixels == number) for number in np.unique(pixels).tolist() if number not in background]
    mask = pixels >= ((dataset.get("MaximumFractionalValue", 255) + 1) // 2 if segmentation_type == "FRACTIONAL" else 1)
    if not mask.any():
        return []
    return [(_get_group(dataset, index, "SegmentIdentificationSequence")[0].ReferencedSegmentNumber, mask)]


def _get_group(dataset: Dataset, index: int, keyword: str) -> list[Dataset]:
    """Return the items of the functional group `keyword` of the frame `index`, which may be shared by all frames."""
    per_frame_groups = dataset.get("PerFrameFunctionalGroupsSequence")
    groups = [
        *([per_frame_groups[index]] if per_frame_groups else []),
        *dataset.get("SharedFunctionalGroupsSequence", ()),
    ]
    return next((group[keyword].value for group in groups if group.get(keyword)), [])


def _map_frames_by_position(
    frames: tuple[Frame, ...], size: tuple[int, int], grid: LabelGrid
) -> tuple[int, list[FrameMapper]]:
    check_parallel_frames(frames)
    to_index = grid.get_index_affine()
    vectors = to_index[:3, :3] @ frames[0].build_affine()[:3, :3]  # of a column, a row and 1 mm along the normal
    axis = grid.find_slice_axis(np.abs(vectors[:, :2]) @ size)
    origins = np.array([frame.position for frame in frames]) @ to_index[:3, :3].T + to_index[:3, 3]
    matrix = np.delete(vectors[:, 1::-1], axis, axis=0)
    is_same_grid = np.allclose(np.linalg.norm(matrix, axis=0), 1, atol=0.01)
    thickness = abs((frames[0].slice_spacing or frames[0].thickness) * vectors[axis, 2])
    slices = grid.assign_slices(origins[:, axis], axis, thickness, is_same_grid)
    return axis, [
        partial(_resample_frame, grid, axis, matrix, origin, frame_slices)
        for origin, frame_slices in zip(np.delete(origins, axis, axis=1), slices, strict=True)
    ]


def _resample_frame(
    grid: LabelGrid, axis: int, matrix: np.ndarray, origin: np.ndarray, slices: range, mask: np.ndarray
) -> Patch:
    """Resample `mask` by nearest neighbor. `matrix` and `origin` map its indices to the image's in-plane indices."""
    rows, columns = find_bounding_box(mask)
    corners = np.array([[row, column] for row in (rows.start, rows.stop) for column in (columns.start, columns.stop)])
    start, shape = grid.clip_box((corners - 0.5) @ matrix.T + origin, axis)
    if not slices or not shape.all():
        return Patch(range(0), start, np.zeros((0, 0), bool))
    inverse = np.linalg.inv(matrix)
    values = ndimage.affine_transform(mask, inverse, inverse @ (start - origin), shape, order=0, mode="grid-constant")
    return Patch(slices, start, values)


def _map_frames_by_reference(dataset: Dataset, frame_count: int, grid: LabelGrid) -> list[FrameMapper]:
    """Map frames without positions, as of a radiograph or a cine loop, to the source frames that they name."""
    if grid.stack is None or grid.stack.is_resampled or (dataset.Columns, dataset.Rows) != grid.size[:2]:
        raise InputError(f"{grid.path}: cannot be aligned with {grid.image_path}, since one of them has no position")
    sources = {(header.sop_instance_uid, frame + 1): index for index, (header, frame) in enumerate(grid.stack.sources)}

    def transpose_frame(slices: range, mask: np.ndarray) -> Patch:
        rows, columns = find_bounding_box(mask)
        return Patch(slices, (columns.start, rows.start), mask[rows, columns].T.copy())

    mappers: list[FrameMapper] = []
    for frame_index in range(frame_count):
        derivations = _get_group(dataset, frame_index, "DerivationImageSequence") or [dataset]
        if references := derivations[0].get("SourceImageSequence"):
            number = int((get_numbers(references[0], "ReferencedFrameNumber") or [1])[0])
            index = sources.get((references[0].get("ReferencedSOPInstanceUID"), number))
        elif grid.size[2] == 1:
            index = 0
        else:
            raise InputError(f"{grid.path}: frame {frame_index + 1} has neither a position nor a source image")
        mappers.append(partial(transpose_frame, range(0) if index is None else range(index, index + 1)))
    return mappers
