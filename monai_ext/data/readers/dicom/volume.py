"""Read the voxels of a DICOM series or file. SimpleITK would cast all slices to the first one's rescaled dtype."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, iter_pixels
from scipy import ndimage

from monai_ext.data.readers.dicom.codecs import create_decoder
from monai_ext.data.readers.dicom.frames import Frame
from monai_ext.data.readers.dicom.headers import Header, open_dataset, read_header
from monai_ext.data.readers.dicom.selection import SeriesSelector, select_series
from monai_ext.data.readers.dicom.stack import Stack, StackError, build_stack
from monai_ext.data.readers.integrity import check_size
from monai_ext.utils.errors import InputError, reading

QUANTITATIVE_MODALITIES = ("CT", "PT")
UNSUPPORTED_CONTENT = {
    "SEG": "is a DICOM segmentation, not an image; give it as the label of its series",
    "RTSTRUCT": "is an RT structure set, not an image; give it as the label of its series",
    "SM": "is a whole-slide image, not a scan",
}


def open_stack(path: Path, series: SeriesSelector = None) -> Stack:
    """Read the headers of a DICOM file, or of the scan in a directory that `series` selects."""
    if path.is_dir():
        selected = select_series(path, series)
        if selected.content == "invalid":
            raise InputError(f"{path}: {selected.reason}")
        if selected.content != "volume" and len(selected.files) > 1:
            raise InputError(f"{path}: {selected} is not one volume; give its files separately")
        headers: Sequence[Header] = selected.headers
    else:
        headers = [header := read_header(path)]
        if not header.frames:
            cause = header.error or UNSUPPORTED_CONTENT.get(header.modality)
            raise InputError(f"{path}: {cause or f'{uid.UID(header.sop_class_uid).name} has no pixel data'}")
    try:
        return build_stack(headers)
    except StackError as error:
        raise InputError(f"{path}: {error}") from error


def read_dicom_volume(
    path: Path, series: SeriesSelector = None, is_mask: bool = False
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Return the (C, X, Y, Z) voxels, the LPS affine and the grid metadata.

    With `is_mask`, MONOCHROME1 is not inverted, a palette is not applied, and resampling does not interpolate.
    """
    stack = open_stack(path, series)
    first = stack.sources[0][0]
    check_size(path, (*stack.size, first.pixel_options["samples_per_pixel"]))
    voxels = _read_frames(stack, is_mask)
    if stack.is_resampled:
        voxels = _resample_frames(voxels, stack, is_mask)
    grid = {
        "stored_dims": 3,
        "unit": "mm" if stack.has_spacing else "unknown",
        "mm_per_unit": float(stack.has_spacing),
        "components": voxels.shape[-1] > 1,
        "series_uid": first.series_uid,
        "has_patient_position": first.frames[0].has_geometry,
    }
    return voxels.T, stack.affine, grid


def _read_frames(stack: Stack, is_mask: bool) -> np.ndarray:
    """Decode the frames one at a time into a (frames, rows, columns, samples) array."""
    slice_indices: dict[Header, dict[int, int]] = defaultdict(dict)
    for slice_index, (header, frame_index) in enumerate(stack.sources):
        slice_indices[header][frame_index] = slice_index
    is_integral = all(frame.slope.is_integer() and frame.intercept.is_integer() for frame in stack.frames)
    voxels = np.empty(0)
    for header, indices in slice_indices.items():
        with reading(header.path, "DICOM"):
            # The strict zip rejects compressed pixel data with too few or too many frames.
            for (frame_index, frame), stored in zip(
                enumerate(header.frames), _decode_frames(header, is_mask), strict=True
            ):
                values = np.atleast_3d(_rescale_frame(stored, frame, is_integral))
                if not voxels.size:
                    voxels = np.empty((len(stack.sources), *values.shape), values.dtype.newbyteorder("="))
                elif not np.can_cast(values.dtype, voxels.dtype):
                    voxels = voxels.astype(np.result_type(voxels, values))
                voxels[indices[frame_index]] = values
    return voxels


def _decode_frames(header: Header, is_mask: bool) -> Iterator[np.ndarray]:
    """Yield the frames of one file, before rescaling, such that higher values are brighter."""
    options = header.pixel_options
    photometric = "MONOCHROME2" if is_mask else options.get("photometric_interpretation")
    if photometric == "PALETTE COLOR" or (header.has_modality_lut and not is_mask):
        with open_dataset(header.path, stop_before_pixels=True) as dataset:
            apply_lut = _apply_palette if photometric == "PALETTE COLOR" else apply_modality_lut
            frames: Iterator[np.ndarray] = (apply_lut(frame, dataset) for frame in iter_stored_frames(header))
    else:
        frames = iter_stored_frames(header)
    # HU and activity keep their meaning, whatever the display polarity.
    if photometric != "MONOCHROME1" or header.modality in QUANTITATIVE_MODALITIES:
        return frames
    return (_invert_frame(frame, header) for frame in frames)


def _apply_palette(indices: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return 8-bit RGB. Palettes store 8-bit colors in the high byte of 16-bit entries."""
    colors = apply_color_lut(indices, dataset)[..., :3]
    return (colors >> 8 * (colors.itemsize - 1)).astype(np.uint8)


def _invert_frame(frame: np.ndarray, header: Header) -> np.ndarray:
    if frame.dtype.kind == "u" and not header.has_modality_lut:
        return 2 ** header.pixel_options["bits_stored"] - 1 - frame
    return -frame if frame.dtype.kind == "f" else ~frame


def iter_stored_frames(header: Header) -> Iterator[np.ndarray]:
    """Yield the stored values of each frame of one file. YBR is converted to RGB."""
    if header.transfer_syntax == uid.DeflatedExplicitVRLittleEndian:  # has no offset in the file
        with open_dataset(header.path) as dataset:
            yield from iter_pixels(dataset)
        return
    with header.path.open("rb") as file:
        file.seek(header.pixel_offset)
        for frame, _ in create_decoder(header.transfer_syntax).iter_array(file, **header.pixel_options):
            yield frame


def _rescale_frame(stored: np.ndarray, frame: Frame, is_integral: bool) -> np.ndarray:
    """Apply the slope and intercept. If `is_integral`, integers stay in the smallest signed dtype that holds them."""
    if not is_integral or stored.dtype.kind == "f":
        return stored.astype(np.float32) * np.float32(frame.slope) + np.float32(frame.intercept)
    slope, intercept = int(frame.slope), int(frame.intercept)
    if (slope, intercept) == (1, 0):
        return stored
    limit = max(abs(int(value) * slope + intercept) for value in (stored.min(), stored.max()))
    dtype = np.result_type(np.int16, np.min_scalar_type(-limit - 1))
    # Integer arithmetic wraps around, so the result is exact even if an intermediate value overflows.
    values = stored.astype(dtype)
    if slope != 1:
        values *= np.array(slope).astype(dtype)
    values += np.array(intercept).astype(dtype)
    return values


def _resample_frames(frames: np.ndarray, stack: Stack, is_mask: bool) -> np.ndarray:
    """Resample `frames` to the orthogonal, evenly spaced grid of `stack`. The padding gets the minimum value."""
    columns, rows, slice_count = stack.size
    minimum, frame_indices = frames.min(), np.arange(len(frames))
    positions = np.interp(np.arange(slice_count), stack.origins[:, 2], frame_indices)
    voxels = np.empty((slice_count, rows, columns, frames.shape[-1]), frames.dtype)

    def shift_frame(index: int) -> np.ndarray:
        offset = stack.origins[index, 1::-1]
        start = np.floor(offset + 0.5).astype(int)
        fraction = (*(offset - start), 0)
        canvas = np.full(voxels.shape[1:], minimum, np.float32)
        target = canvas[start[0] :, start[1] :][: frames.shape[1], : frames.shape[2]]
        target[:] = frames[index] if is_mask else ndimage.shift(frames[index], fraction, np.float32, 1, "nearest")
        return canvas

    for slice_index, position in enumerate(stack.find_nearest_frames() if is_mask else positions):
        values = shift_frame(int(position))
        if weight := position % 1:
            values += weight * (shift_frame(int(position) + 1) - values)
        voxels[slice_index] = values if voxels.dtype.kind == "f" else values.round()
    return voxels
