"""Compare the grid of a mask with that of its image."""

import numpy as np
from nibabel import orientations

from monai_ext.data.readers.scans import Scan
from monai_ext.utils.errors import InputError

MAX_SHIFT = 0.25  # voxels


def has_position(scan: Scan) -> bool:
    """Return whether the format of `scan` states its position in space. A TIFF has at most a voxel size."""
    return bool(scan.grid and scan.grid.get("has_origin", True))


def convert_mask_affine(image: Scan, mask: Scan) -> np.ndarray:
    """Return the affine of `mask` in the unit of `image`, allowing for tools that copy only part of its header."""
    image_affine, mask_affine = np.asarray(image.affine), np.asarray(mask.affine)
    headers = [scan.grid.get("nifti_geometry", {}) for scan in (image, mask)]
    sforms = [[header[f"srow_{axis}"] for axis in "xyz"] for header in headers if header.get("sform_code")]
    if len(sforms) == 2 and np.array_equal(sforms[0], sforms[1]):
        return image_affine  # which differs from the sform if that has the placeholder scale 1
    ratio = (mask.grid.get("mm_per_unit") or 1) / (image.grid.get("mm_per_unit") or 1)
    candidates = (mask_affine, np.diag([ratio, ratio, ratio, 1]) @ mask_affine)
    return min(candidates, key=lambda affine: abs(np.linalg.slogdet(np.linalg.solve(image_affine, affine))[1]))


def align_to_image(image: Scan, mask: Scan, values: np.ndarray) -> np.ndarray:
    """Reorient `values`, which lie on the grid of `mask`, to that of `image`, and reject any other difference."""
    size = image.values.shape[1:]
    if values.ndim == 2 and len(size) == 3:  # a 2D mask of a single-slice DICOM file
        values = values.T[..., None]
    elif values.ndim == 3 and len(size) == 2 and values.shape[2] == 1:
        values = values[..., 0].T
    elif has_position(image) and has_position(mask) and image.affine is not None and mask.affine is not None:
        mask_affine = convert_mask_affine(image, mask)
        orientation = orientations.io_orientation(np.linalg.solve(image.affine, mask_affine))
        affine = mask_affine @ orientations.inv_ornt_aff(orientation, values.shape)
        values = orientations.apply_orientation(values, orientation)
        corners = np.column_stack([np.array(list(np.ndindex(2, 2, 2))) * (np.array(size) - 1), np.ones(8)])
        shift = np.abs(corners @ np.linalg.solve(image.affine, affine).T - corners).max()
        # Converters choose different origins and spacings for a radiograph or a cine loop.
        if values.shape == size and shift > MAX_SHIFT and image.grid.get("has_patient_position", True):
            raise InputError(f"{mask.path}: mask is offset by up to {shift:.1f} voxels from the grid of {image.path}")
    if values.shape != size:
        mask_size, image_size = [" x ".join(map(str, shape)) for shape in (values.shape, size)]
        raise InputError(f"{mask.path}: mask size {mask_size} differs from the size {image_size} of {image.path}")
    return values
