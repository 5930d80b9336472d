"""Load and augment bags of patch features."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import MapTransform, Randomizable, Transform

from monai_ext.data import SlideFeatures, read_slide_features
from monai_ext.transforms.dictionary import RandDictionaryTransform

__all__ = ["LoadSlideFeaturesd", "RandPatchSubset", "RandPatchSubsetd"]


class LoadSlideFeaturesd(MapTransform):
    """Replace a path with its (features, patches) tensor, and add ``file_name`` and ``slide``, its `SlideFeatures`.

    If the item has ``features``, that file is read in place of the path.

    Args:
        keys: the key of the path.
        source: returns the `SlideFeatures` of a path, as a `SlideFeatureSource` does.
    """

    def __init__(self, keys: KeysCollection, source: Callable[..., SlideFeatures] = read_slide_features) -> None:
        super().__init__(keys)
        self.source = source

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        (key,) = self.key_iterator(data)
        slide = self.source(data.get("features", data[key]))
        return {**data, key: torch.from_numpy(slide.features).T, "slide": slide, "file_name": Path(data[key]).name}


class RandPatchSubset(Randomizable, Transform):
    """Keep a random subset of the patches of a (features, patches) bag, in random order.

    Args:
        fraction: the fraction of the patches to keep, rounded up.
    """

    def __init__(self, fraction: float = 0.75) -> None:
        if not 0 < fraction <= 1:
            raise ValueError(f"fraction must be above 0 and at most 1, got {fraction}")
        self.fraction = fraction

    def randomize(self, data: NdarrayOrTensor) -> None:
        self._indices = self.R.permutation(data.shape[1])[: int(np.ceil(self.fraction * data.shape[1]))]

    def __call__(self, bag: NdarrayOrTensor, randomize: bool = True) -> NdarrayOrTensor:
        if randomize:
            self.randomize(bag)
        return bag.swapaxes(0, 1)[self._indices].swapaxes(0, 1)  # a patch's features are contiguous in memory


class RandPatchSubsetd(RandDictionaryTransform):
    """Dictionary form of `RandPatchSubset`."""

    def __init__(self, keys: KeysCollection, fraction: float = 0.75, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, RandPatchSubset(fraction), allow_missing_keys)
