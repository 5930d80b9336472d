"""Read 2D images and volumes through one interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.readers.channel_files import list_channel_files, select_channel_files
from monai_ext.data.readers.dicom.selection import SeriesSelector
from monai_ext.data.readers.file_types import VOLUME_EXTENSIONS, is_dicom
from monai_ext.data.readers.images import TIFF_EXTENSIONS, read_picture
from monai_ext.data.readers.units import read_tiff_voxel_size
from monai_ext.data.readers.volumes import LPS_TO_RAS, read_volume
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension

__all__ = ["Scan", "read_scan"]

GRAY_TOLERANCE = 2  # the largest channel difference that JPEG introduces in a grayscale image


@dataclass
class Scan:
    """An image with its stored values and geometry.

    Attributes:
        path: the source file or DICOM directory.
        values: (C, H, W) for a 2D image, (C, X, Y, Z) for a volume.
        affine: the voxel-to-RAS affine of a volume.
        grid: the metadata required to write on the same grid. Empty for 2D image formats, whose pixel size is unknown.
    """

    path: Path
    values: np.ndarray
    affine: np.ndarray | None = None
    grid: dict[str, Any] = field(default_factory=dict)

    @property
    def channels(self) -> int:
        """The number of distinct channels: 1 for a grayscale image saved as RGB."""
        return 1 if not self.grid and self._has_equal_rgb_channels() else len(self.values)

    def _has_equal_rgb_channels(self) -> bool:
        tolerance = GRAY_TOLERANCE if self.values.dtype == np.uint8 else 0
        return len(self.values) == 3 and (self.values.max(0) - self.values.min(0)).max() <= tolerance

    def with_channels(self, count: int) -> np.ndarray:
        """Return the values with `count` channels, converting grayscale from or to RGB, or joining channel files."""
        if len(self.values) == count:
            return self.values
        if not self.grid and self.channels == 1 and count in (1, 3):
            return self.values[:1].repeat(count, axis=0)
        if count == 1 and self.grid.get("components") and self._has_equal_rgb_channels():  # as in ultrasound DICOM
            return self.values[:1]
        if len(self.values) == 1 and len(files := list_channel_files(self.path)) == count:
            return self._join_channel_files(files[1:])
        raise InputError(f"{self.path}: has {len(self.values)} channels, but the model requires {count}")

    def _join_channel_files(self, paths: Sequence[Path]) -> np.ndarray:
        scans = [self, *map(read_scan, paths)]
        for scan in scans[1:]:
            has_affines = scan.affine is not None and self.affine is not None
            if scan.values.shape[1:] != self.values.shape[1:] or (
                has_affines and not np.allclose(np.asarray(scan.affine), np.asarray(self.affine), atol=0.01)
            ):
                raise InputError(f"{scan.path}: channel file differs in size or affine from {self.path}")
        return np.concatenate([scan.values[: scan.channels] for scan in scans])


def is_volume_file(path: Path) -> bool:
    """Return whether `path` is a volume file or a DICOM directory, as opposed to a 2D image format."""
    return path.is_dir() or split_extension(path)[1] in VOLUME_EXTENSIONS or is_dicom(path)


def read_scan(path: StrPath, series: SeriesSelector = None) -> Scan:
    """Read a 2D image, a TIFF stack, a volume or a DICOM series. Transparent pixels become black.

    Args:
        path: the file, or a directory with a DICOM series.
        series: the number, description, modality or UID of a DICOM series, for a directory that has several, or the
            one-based number or the name of an image, for a TIFF that has several.
    """
    scan = decode_scan(Path(path), series=series)
    values = scan.values
    # In a TIFF, a second or fourth sample is more often another MR sequence than an alpha channel.
    if not scan.grid and len(values) in (2, 4) and split_extension(path)[1] not in TIFF_EXTENSIONS:
        scan.values = (values[:-1] * (values[-1] / np.iinfo(values.dtype).max)).round().astype(values.dtype)
    if values.dtype.kind == "c":
        raise InputError(f"{path}: complex dtype {values.dtype} is not supported; save the magnitude instead")
    return scan


def read_case_scan(case: Mapping[Any, Any], channel_names: Sequence[str] | None = None) -> Scan:
    """Read the image of a `case` from `read_cases`, joining its channel files in the order of `channel_names`."""
    first_path, *other_paths = select_channel_files(case, channel_names)
    scan = read_scan(first_path, case.get("series"))
    if other_paths:
        scan.values = scan._join_channel_files(other_paths)
    elif "channel_paths" not in case:
        scan.values = scan.with_channels(case.get("channel_files", len(scan.values)))
    return scan


def decode_scan(path: Path, palette_indices: bool = False, series: SeriesSelector = None) -> Scan:
    """Decode any supported image file without interpreting its values. See `read_picture` and `read_scan`."""
    if is_volume_file(path):
        return Scan(path, *read_volume(path, series, is_mask=palette_indices))
    values = read_picture(path, palette_indices, series)
    if values.ndim == 3:
        return Scan(path, values)
    # A TIFF stack gets ITK's default orientation, so that viewers align it with its prediction.
    if (voxel_mm := read_tiff_voxel_size(path, series)) is None:
        return Scan(path, values.swapaxes(1, 2), LPS_TO_RAS.copy())
    grid = {"stored_dims": 3, "unit": "mm", "mm_per_unit": 1.0, "components": len(values) == 3, "has_origin": False}
    return Scan(path, values.swapaxes(1, 2), LPS_TO_RAS @ np.diag([*voxel_mm, 1]), grid)
