"""The dense CRF over the measured pixels of a section."""

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type

from monai_ext.data import to_pixel_map
from monai_ext.ops import GaussianKernel, dense_crf
from monai_ext.ops.crf.graph import convert_to_plain_tensor
from monai_ext.transforms.dense_crf import convert_value_errors
from monai_ext.transforms.dictionary import DictionaryTransform

__all__ = ["ApplyPixelCRF", "ApplyPixelCRFd"]


class ApplyPixelCRF(Transform):
    """Smooth probabilities (pixels, classes) at coordinates (pixels, 2 or 3) with `dense_crf`, section by section.

    Unmeasured pixels and pixels with NaN probabilities are excluded.

    Args:
        weight: the weight of the smoothness kernel.
        sigma: the standard deviation of the smoothness kernel, in pixels.
        iterations: the number of mean-field iterations.
    """

    def __init__(self, weight: float = 2.0, sigma: float = 1.0, iterations: int = 10) -> None:
        with convert_value_errors("dense CRF"):
            self.kernel = GaussianKernel(weight, sigma)
        self.iterations = iterations

    def __call__(self, probabilities: NdarrayOrTensor, coordinates: NdarrayOrTensor) -> NdarrayOrTensor:  # type: ignore[override]
        values, positions = (
            convert_to_plain_tensor(part).cpu().numpy().copy() for part in (probabilities, coordinates)
        )
        sections = positions[:, 2] if positions.shape[1] > 2 else np.zeros(len(positions))
        for section in np.unique(sections):
            indices = np.flatnonzero((sections == section) & ~np.isnan(values).any(1))
            if len(indices) > 1:
                cells = (positions[indices, :2] - positions[indices, :2].min(0)).astype(int)
                grid = to_pixel_map(values[indices], cells + 1)
                with convert_value_errors("dense CRF"):
                    filled, measured = np.nan_to_num(grid, nan=1 / len(grid)), ~np.isnan(grid[0])
                    smoothed = dense_crf(filled, [self.kernel], self.iterations, mask=measured)
                values[indices] = smoothed[:, cells[:, 1], cells[:, 0]].T
        return convert_to_dst_type(torch.from_numpy(values), probabilities)[0]


class ApplyPixelCRFd(DictionaryTransform):
    """Dictionary form of `ApplyPixelCRF`; ``coordinates_key`` holds the coordinates."""

    def __init__(
        self,
        keys: KeysCollection,
        coordinates_key: str = "coordinates",
        weight: float = 2.0,
        sigma: float = 1.0,
        iterations: int = 10,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, ApplyPixelCRF(weight, sigma, iterations), allow_missing_keys, [coordinates_key])
