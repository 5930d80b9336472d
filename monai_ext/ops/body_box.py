"""Find the part of a volume that is not air."""

import functools

import numpy as np

from monai_ext.ops.components import find_bounding_box

AIR_LEVEL = 0.1  # as a fraction of the intensity range
BODY_MARGIN = 8  # in voxels
Box = tuple[slice, ...]


def find_body_box(values: np.ndarray, margin: int = BODY_MARGIN, air: float = -np.inf) -> Box:
    """Return the bounding box of the voxels of `values` (C, X, Y, Z) that are brighter than air in any channel.

    The box is extended by `margin` voxels. A volume without such voxels gives its whole extent. Intensities below
    `air` count as that value.
    """
    sample = values[:, *(slice(None, None, max(1, length // 32)) for length in values.shape[1:])]
    low, high = np.percentile(np.nan_to_num(sample.astype(np.float32)), [0.5, 99.5], axis=(1, 2, 3), keepdims=True)
    low = low.clip(min=air)
    is_body = functools.reduce(np.logical_or, values > (low + AIR_LEVEL * (high - low)).astype(np.float32))
    box = find_bounding_box(is_body, margin) or (slice(None),) * 3
    return tuple(slice(*bounds.indices(length)[:2]) for bounds, length in zip(box, is_body.shape, strict=True))
