"""An imzML reader for MONAI's ``LoadImage``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from monai.data import ImageReader
from monai.utils import ensure_tuple

from monai_ext.data.datasets.lazy_spectra import LazySpectra
from monai_ext.data.planning.spectra_axis import MassAxis
from monai_ext.data.readers.spectra.source import is_imzml, open_spectra
from monai_ext.data.writers.spectra_maps import MAX_MAP_VALUES, compute_grid, to_pixel_map
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

__all__ = ["ImzMLReader"]


class ImzMLReader(ImageReader):
    """Read a whole imzML file as (bins, H, W) or (bins, sections, H, W), with 0 at unmeasured pixels.

    The metadata contains ``mz``, the m/z value of each bin, and ``measured``, a mask of the measured pixels. The array
    is limited to 2^28 values; `ImzML` and `SpectrumDataset` have no such limit.

    Args:
        axis: the axis to resample to. Required for a processed file; a continuous file defaults to its stored axis.
    """

    def __init__(self, axis: MassAxis | Mapping[str, Any] | None = None) -> None:
        self.axis = None if axis is None else MassAxis.of(axis)

    def verify_suffix(self, filename: Sequence[StrPath] | StrPath) -> bool:
        return all(map(is_imzml, ensure_tuple(filename)))

    def read(self, data: Sequence[StrPath] | StrPath, **kwargs: Any) -> Any:
        if len(paths := ensure_tuple(data)) != 1:
            raise InputError(f"ImzMLReader reads one file at a time, got {len(paths)}")
        return open_spectra(paths[0])

    def get_data(self, img: Any) -> tuple[np.ndarray, dict]:
        if self.axis is None and not img.is_continuous:
            raise InputError(f"{img.path}: the spectra have different m/z values, so ImzMLReader requires an axis")
        mz = img.spectrum(0)[0] if self.axis is None else self.axis.centres
        size = compute_grid(img.coordinates)[1]
        if max(len(img), size.prod(dtype=float)) * len(mz) > MAX_MAP_VALUES:
            raise InputError(f"{img.path}: exceeds the limit of 2^28 values for one array; read it with ImzML")
        if self.axis is None:
            values = img.intensities(range(len(img)))
            img.check_intact(values)
        else:
            spectra = LazySpectra(img, self.axis)
            values = np.concatenate([spectra.read(chunk)[:, 0] for chunk in spectra.chunks()])
        cube = to_pixel_map(np.nan_to_num(values, copy=False), img.coordinates)
        measured = ~np.isnan(cube[0])
        cube[:, ~measured] = 0
        width, height = np.divide(img.pixel_size, 1000) if img.pixel_size else (1.0, 1.0)
        affine = np.diag([height, width, 1, 1] if measured.ndim == 2 else [1, height, width, 1])
        meta = {"affine": affine, "original_affine": affine, "spatial_shape": np.array(measured.shape)}
        return cube, meta | {"original_channel_dim": 0, "mz": mz, "measured": measured}
