"""Read NIfTI, NRRD, MHA and DICOM volumes as channel-first arrays with a RAS affine."""

import math
import os
import re
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from nibabel.affines import voxel_sizes
from nibabel.volumeutils import array_from_file

from monai_ext.data.readers.dicom.selection import SeriesSelector
from monai_ext.data.readers.dicom.volume import read_dicom_volume
from monai_ext.data.readers.file_types import NIFTI_EXTENSIONS, is_dicom
from monai_ext.data.readers.integrity import (
    check_length,
    check_metaimage_dimensions,
    check_size,
    check_voxel_data,
    read_header_fields,
)
from monai_ext.data.readers.units import MM_PER_NIFTI_UNIT, read_header_unit
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension

__all__ = ["read_volume"]

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
NIFTI_UNIT_NAMES = {1: "meter", 2: "mm", 3: "micron"}
# PLUS marks reconstructed volumes as lists too, so only the fields of a second frame identify a sequence.
SEQUENCE_FIELD = re.compile(rb"seq_frame0*1_(\w*transform|timestamp)")
_GEOMETRY_FIELDS = (
    *("pixdim", "qform_code", "sform_code"),
    *(f"quatern_{part}" for part in "bcd"),
    *(f"{field}_{axis}" for field in ("qoffset", "srow") for axis in "xyz"),
)


def read_volume(
    path: StrPath, series: SeriesSelector = None, is_mask: bool = False
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Read a file or DICOM directory, and return the (C, X, Y, Z) voxels, the RAS affine and the grid metadata.

    A fourth axis becomes the channel axis; the metadata's ``components`` marks vector voxels such as RGB. A 2D file has
    one slice. The metadata's ``mm_per_unit`` is the length of the affine's unit, or 0 if there is no voxel size.

    Args:
        path: the file or directory.
        series: the number, description, modality or UID of a DICOM series, for a directory that has several.
        is_mask: return the stored values of a DICOM image, without palette, inversion or interpolation.
    """
    path = Path(path)
    with reading(path, "a volume"):
        if path.is_dir() or is_dicom(path):
            voxels, affine, grid = read_dicom_volume(path, series, is_mask)
            affine = LPS_TO_RAS @ affine
        else:
            voxels, affine, grid = (_read_nifti if split_extension(path)[1] in NIFTI_EXTENSIONS else _read_with_itk)(
                path
            )
    if not np.isfinite(affine).all() or np.linalg.det(affine) == 0:
        raise InputError(f"{path}: invalid voxel size or orientation: the header's affine is singular or not finite")
    return np.require(voxels, voxels.dtype.newbyteorder("="), "W"), affine, grid


def _read_nifti(path: Path) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    image: Any = nibabel.load(path, mmap=False)
    check_size(path, image.shape)
    if sum(length > 1 for length in image.shape[3:]) > 1:
        raise InputError(f"{path}: expected at most one channel axis, got the shape {image.shape}")
    voxels, proxy = _read_unscaled_voxels(path, image), image.dataobj
    if voxels.dtype.names:  # RGB voxels
        voxels = np.stack([voxels[name] for name in voxels.dtype.names], axis=-1)
    elif (proxy.slope, proxy.inter) != (1, 0):
        voxels = voxels.astype(np.result_type(voxels, np.float32))  # nibabel's scaling makes two float64 copies
        voxels *= proxy.slope
        voxels += proxy.inter
    size = (*image.shape, 1, 1)[:3]
    unit = NIFTI_UNIT_NAMES.get(int(image.header["xyzt_units"]) % 8, "unknown")  # ignores the time unit
    grid = {"stored_dims": min(image.ndim, 3), "unit": unit, "mm_per_unit": MM_PER_NIFTI_UNIT[unit]}
    grid["components"] = bool(proxy.dtype.names) or image.ndim > 4
    # Viewers differ in whether they use the qform or the sform, so an output must copy both.
    grid["nifti_geometry"] = {name: image.header[name].tolist() for name in _GEOMETRY_FIELDS}
    return np.moveaxis(voxels.reshape(*size, -1), -1, 0), choose_nifti_affine(image.header), grid


def choose_nifti_affine(header: Any) -> np.ndarray:
    """Return nibabel's affine, unless the sform is empty, or has the scale 1 while pixdim has another voxel size."""
    affine = header.get_best_affine()
    sizes = np.where(np.arange(3) < header["dim"][0], np.abs(header["pixdim"][1:4]), 1)
    has_unit_scale = np.allclose(voxel_sizes(affine), 1, atol=1e-4) and not np.allclose(sizes, 1, atol=1e-3)
    if not header["sform_code"] or not (sizes > 0).all() or not (has_unit_scale or not affine[:3, :3].any()):
        return affine
    if header["qform_code"]:
        return header.get_qform()
    return affine @ np.diag([*sizes, 1]) if has_unit_scale else header.get_base_affine()


def _read_unscaled_voxels(path: Path, image: Any) -> np.ndarray:
    """Decode the voxels with nibabel from a stream opened here, because nibabel never verifies the gzip checksum."""
    is_gzipped, dtype = path.suffix.lower() == ".gz", image.dataobj.dtype
    offset = max(image.dataobj.offset, image.header.single_vox_offset)  # some writers leave vox_offset at 0
    voxel_bytes = math.prod(image.shape) * dtype.itemsize
    check_length(path, offset + voxel_bytes, is_gzipped)
    with igzip.open(path) if is_gzipped else path.open("rb") as stream:  # igzip is twice as fast as zlib
        try:
            # Decompress twice only if the gzip trailer is unexpected, so that a truncated file allocates nothing.
            is_suspect = is_gzipped and _read_gzip_size(path) != (offset + voxel_bytes) % 2**32
            if is_suspect and (actual_bytes := stream.seek(0, os.SEEK_END) - offset) < voxel_bytes:
                raise EOFError(f"expected {voxel_bytes} bytes, got {actual_bytes}")
            voxels = array_from_file(image.shape, dtype, stream, offset, mmap=False)
            stream.seek(0, os.SEEK_END)  # gzip verifies its checksum at the end of the stream
        except (OSError, EOFError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path}: voxel data is truncated or corrupt ({cause})") from error
    return voxels


def _read_gzip_size(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read(), "little")


def _read_with_itk(path: Path) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    image = _read_itk_file(path)
    dims = image.GetDimension()
    if dims > 3 and image.GetNumberOfComponentsPerPixel() > 1:
        raise InputError(f"{path}: expected one channel axis, got both a fourth axis and vector components")
    size, spatial_dims = (*image.GetSize(), 1)[:3], min(dims, 3)
    array = SimpleITK.GetArrayFromImage(image)
    voxels = array.reshape(-1, *size[::-1]).transpose(0, 3, 2, 1) if dims > 3 else array.reshape(*size[::-1], -1).T
    affine = np.eye(4)
    axis_vectors = np.reshape(image.GetDirection(), (dims, dims)) * image.GetSpacing()
    affine[:spatial_dims, :spatial_dims] = axis_vectors[:spatial_dims, :spatial_dims]
    affine[:spatial_dims, 3] = image.GetOrigin()[:spatial_dims]
    affine, unit = read_header_unit(path, affine)
    grid = {"stored_dims": spatial_dims, "unit": unit, "mm_per_unit": MM_PER_NIFTI_UNIT[unit]}
    # ITK also reads the frames of an NRRD sequence as components.
    is_sequence = bool({b"list", b"time"} & set(read_header_fields(path)[0].get(b"kinds", b"").split()))
    has_components = image.GetNumberOfComponentsPerPixel() > 1 and not is_sequence
    return voxels, LPS_TO_RAS @ affine, grid | {"components": has_components}


def _read_itk_file(path: Path) -> Any:
    import SimpleITK

    reader = _open_header(path)
    if reader.GetDimension() <= 3 and any(map(SEQUENCE_FIELD.fullmatch, read_header_fields(path)[0])):
        raise InputError(
            f"{path}: is a sequence of tracked 2D frames, not a volume; "
            "reconstruct it first, for example with PLUS's VolumeReconstructor or SlicerIGT"
        )
    value_bytes = SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    check_voxel_data(path, math.prod(reader.GetSize()) * reader.GetNumberOfComponents(), value_bytes)
    try:
        return reader.Execute()
    except RuntimeError as error:
        if reader.GetImageIO() != "MetaImageIO":
            raise
        raise InputError(f"{path}: voxel data is missing, truncated or too large for the available memory") from error


def _open_header(path: Path) -> Any:
    import SimpleITK

    path.open("rb").close()  # raises a specific error for a missing or unreadable file
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    # Set explicitly, because ITK recognizes only lowercase extensions.
    reader.SetImageIO("NrrdImageIO" if re.search(r"(?i)\.n", path.suffix) else "MetaImageIO")
    if reader.GetImageIO() == "MetaImageIO":
        check_metaimage_dimensions(path)
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:  # ITK's message may end in "Reason: Success"
        raise InputError(f"{path}: header is empty, corrupt or in another format") from error
    check_size(path, (*reader.GetSize(), reader.GetNumberOfComponents()))
    return reader
