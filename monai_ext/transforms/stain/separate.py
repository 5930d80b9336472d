"""Separation of an H&E image into stain concentrations."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform

from monai_ext.data import InputError
from monai_ext.ops.stain.samples import sample_tissue
from monai_ext.ops.stain.separation import DEFAULT_STAINS, compute_concentrations, fit_macenko
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.stain.rgb import BACKENDS, RGBInput

__all__ = ["SeparateStains", "SeparateStainsd"]

Stains = Sequence[Sequence[float]] | np.ndarray


class SeparateStains(Transform):
    """Convert (3, H, W) RGB to (2, H, W) float32 hematoxylin and eosin concentrations, in natural-log optical density.

    It accepts the same input as `StainNormalizer`, batches included.

    Args:
        stains: a (3, 2) matrix whose columns are the stains' optical densities, such as the ``stains`` of a
            normalizer's statistics. By default Macenko's method estimates them for each image.
        max_value: see `StainNormalizer`.
    """

    backend = BACKENDS

    def __init__(self, stains: Stains | None = None, max_value: float | None = None) -> None:
        self.stains = None if stains is None else _normalize_stains(np.array(stains, np.float64))
        self.max_value = max_value

    def __call__(self, img: NdarrayOrTensor) -> NdarrayOrTensor:
        rgb = RGBInput(img, self.max_value)
        return rgb.wrap_tiles([compute_concentrations(tile, self._resolve_stains(tile)) for tile in rgb.tiles])

    def _resolve_stains(self, tile: torch.Tensor) -> np.ndarray:
        if self.stains is not None:
            return self.stains
        pixels = sample_tissue([tile])
        return DEFAULT_STAINS.stains if pixels is None else fit_macenko(pixels).stains


class SeparateStainsd(DictionaryTransform):
    """Dictionary form of `SeparateStains`."""

    def __init__(
        self,
        keys: KeysCollection,
        stains: Stains | None = None,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, SeparateStains(stains, max_value), allow_missing_keys)


def _normalize_stains(stains: np.ndarray) -> np.ndarray:
    if stains.shape != (3, 2) or not np.isfinite(stains).all() or np.linalg.matrix_rank(stains) < 2:
        raise InputError(f"stains must be a (3, 2) matrix with linearly independent columns, got {stains.tolist()}")
    return stains / np.linalg.norm(stains, axis=0)
