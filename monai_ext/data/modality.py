"""Tell CT in Hounsfield units from other images, so that a model rejects the modality that it was not trained on."""

import numpy as np

from monai_ext.utils.errors import InputError

MAX_SAMPLES = 2**16
MAX_FAT_HU = -30
MAX_BONE_HU = 4000
MAX_RINGING = 0.2  # the undershoot of spline interpolation, relative to an edge's height


def is_ct_image(values: np.ndarray) -> bool:
    """Return whether a channel of `values` (C, *size) has the negative values of air or fat, on the scale of HU.

    MR magnitudes have no unit, but their negative values, which only interpolation creates, are relatively small.
    """
    low, high = _measure_range(values)
    return bool(((low <= np.minimum(MAX_FAT_HU, -MAX_RINGING * high)) & (high <= MAX_BONE_HU)).any())


def check_modality(values: np.ndarray, modality: str | None) -> None:
    """Raise `InputError` unless `values` (C, *size) can be of the training images' `modality`: CT, MR or None."""
    if modality is None or is_ct_image(values) == (modality == "CT"):
        return
    low, high = _measure_range(values)
    advice = "; set check_modality=false if that is intended"
    if modality != "CT":
        raise InputError(
            f"the values ({low.min():g} to {high.max():g}) are those of a CT in HU, "
            f"but the model was not trained on CT{advice}"
        )
    if values.min() > min(MAX_FAT_HU, -0.02 * high.min()):  # lenient, since a tight crop has little air or fat
        raise InputError(f"the values ({low.min():g} to {high.max():g}) are not those of a CT in HU{advice}")


def _measure_range(values: np.ndarray) -> np.ndarray:
    """Estimate the 1st and the 99.5th percentile of each channel."""
    step = max(1, round((values[0].size / MAX_SAMPLES) ** (1 / (values.ndim - 1))))
    sample = values[:, *[slice(None, None, step)] * (values.ndim - 1)].reshape(len(values), -1)
    return np.percentile(sample.astype(np.float64), [1, 99.5], axis=1)
