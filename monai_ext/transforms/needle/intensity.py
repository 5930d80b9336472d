"""Intensity normalization of ultrasound volumes, with 0 outside the field of view."""

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type, convert_to_numpy
from scipy import ndimage

from monai_ext.data import InputError
from monai_ext.transforms.dictionary import DictionaryTransform

__all__ = ["NormalizeUltrasound", "NormalizeUltrasoundd", "compress_echoes"]

MAX_SAMPLES = 2**18
MAX_LEVEL = 50.0
# A tinted volume may deviate from one color map by this fraction of its range, in all but a few annotation voxels.
MAX_COLOR_DEVIATION, MAX_COLORED_FRACTION = 0.05, 0.005
NOISE_FLOOR = 0.04  # fraction of the bright tissue level; bounds noise and ringing outside the field of view
OUTSIDE = -1.5  # the output of `compress_echoes` for 0


def compress_echoes(values: np.ndarray) -> np.ndarray:
    """Log-compress a normalized volume to the needle networks' input, which is about 0 in tissue."""
    result = values + 1
    np.log(result, out=result)
    result *= 2.2
    result += OUTSIDE
    return result


class NormalizeUltrasound(Transform):
    """Set black, NaN and out-of-view voxels to 0, and scale the other intensities to a mean of 1.

    The region outside the field of view is uniform, has any value, and covers at least a quarter of the volume's
    boundary. The result is invariant to the unit and offset of the intensities, including dB.

    The first axis is time, unless `LoadScan` read it from RGB or RGBA voxels, or its first three frames of at most four
    are identical. Those yield one frame, and must be gray or tinted by one color map.
    """

    def __call__(self, img: NdarrayOrTensor) -> NdarrayOrTensor:
        values = np.asarray(convert_to_numpy(img), np.float32)
        has_components = getattr(img, "meta", {}).get("components")
        if len(values) in (3, 4) and (has_components or all(np.array_equal(values[0], frame) for frame in values[1:3])):
            values = _convert_to_gray(values)
        black_level, outside = _estimate_black_level(values)
        result = np.nan_to_num(values - np.float32(black_level), copy=False, posinf=0, neginf=0)
        if outside is not None:
            result[outside] = 0
        sample = _subsample_voxels(result).clip(0)
        noise_floor = NOISE_FLOOR * sample[sample >= min(sample.mean(), sample.max())].mean()
        result *= result > noise_floor
        if (sample > noise_floor).any():
            result /= sample[sample > noise_floor].mean()
        return convert_to_dst_type(result.clip(0, MAX_LEVEL, out=result), img, dtype=torch.float32)[0]


class NormalizeUltrasoundd(DictionaryTransform):
    """Dictionary form of `NormalizeUltrasound`."""

    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, NormalizeUltrasound(), allow_missing_keys)


def _convert_to_gray(colors: np.ndarray) -> np.ndarray:
    sample = _subsample_voxels(colors[:3]).reshape(3, -1)
    sample = sample[:, np.isfinite(sample).all(0)]
    if sample.size and (value_range := np.ptp(sample)):
        sample = (sample - sample.min()) / value_range
        terms = np.vander(sample.mean(0), 4)
        deviations = np.abs(terms @ np.linalg.lstsq(terms, sample.T)[0] - sample.T).max(1)
        if (deviations > MAX_COLOR_DEVIATION).mean() > MAX_COLORED_FRACTION:
            raise InputError(
                "volume is in color, as with Doppler; save it as grayscale, or as 4D NIfTI if its components are frames"
            )
    return colors[:3].mean(0, keepdims=True)


def _subsample_voxels(values: np.ndarray) -> np.ndarray:
    step = max(1, round((values.size / MAX_SAMPLES) ** (1 / (values.ndim - 1))))
    return values[:, *[slice(None, None, step)] * (values.ndim - 1)].astype(float).ravel()


def _get_boundary_voxels(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values.take([0, -1], axis).ravel() for axis in range(1, values.ndim)])


def _estimate_black_level(values: np.ndarray) -> tuple[float, np.ndarray | None]:
    """Return the black level, and a mask of the out-of-view region if that has a different value, otherwise None."""
    sample, boundary = (
        part[np.isfinite(part)] for part in (_subsample_voxels(values), np.sort(_get_boundary_voxels(values)))
    )
    if len(sample) == 0:
        return 0.0, None
    if quarter := len(boundary) // 4:
        widths = boundary[quarter:] - boundary[:-quarter]
        fill, width = float(boundary[widths.argmin() + quarter // 2]), widths.min()
        sample = sample.clip(*np.percentile(sample, [0.05, 99.95]))
        mean_deviation = np.abs(sample - fill).mean()
        inside = sample[np.abs(sample - fill) > 0.1 * mean_deviation]
        if len(inside) and width <= 0.02 * mean_deviation:
            low, lower_quartile = np.percentile(inside, [0.1, 25])
            if fill < lower_quartile and low - fill < 3 * (inside.mean() - low):
                return fill, None
            components, count = ndimage.label(np.abs(values - fill) <= width)
            is_outside = np.zeros(count + 1, bool)
            is_outside[_get_boundary_voxels(components)], is_outside[0] = True, False
            return float(np.percentile(sample[np.abs(sample - fill) > width], 0.1)), is_outside[components]
    return float(np.percentile(sample, 0.1)), None
