"""A training dataset of slides' patch features."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import Dataset

from monai_ext.data.readers.slide_features import read_slide_features
from monai_ext.utils.errors import InputError

__all__ = ["FeatureBagDataset", "collate_bags"]


class FeatureBagDataset(Dataset):
    """The ``image`` of each case as a (features, patches) tensor, with its class index in ``label``.

    Args:
        data: cases with a feature file in ``features`` and a class name in ``label``.
        classes: the class names.
        transform: the augmentation, which is applied on every access.
        cache_gb: the memory for cached bags per worker, in GB. The others are read on every access.

    Attributes:
        weights: the sampling weight of each case, which balances the classes.
    """

    def __init__(
        self, data: Sequence[dict], classes: Sequence[str], transform: Callable | None = None, cache_gb: float = 2.0
    ) -> None:
        super().__init__(data, transform)
        indices = {name.casefold(): index for index, name in enumerate(classes)}
        if unknown := [case for case in data if case["label"].casefold() not in indices]:
            raise InputError(f"{unknown[0]['image']}: label {unknown[0]['label']!r} is not one of {list(classes)}")
        self.labels = np.array([indices[case["label"].casefold()] for case in data], np.int64)
        counts = np.bincount(self.labels, minlength=len(classes))
        if data and not counts.all():
            raise InputError(
                f"class {classes[int(counts.argmin())]!r} has no training slide; each class needs at least two patients"
            )
        self.weights = 1 / counts[self.labels]
        self._cache: dict[int, torch.Tensor] = {}
        self._free_bytes = cache_gb * 1e9

    def read_bags(self) -> Iterator[torch.Tensor]:
        """Yield every bag without augmentation."""
        return map(self._load_bag, range(len(self.data)))

    def _transform(self, index: int) -> Any:  # the hook that subclasses of MONAI's Dataset override
        return self.transform({"image": self._load_bag(index), "label": int(self.labels[index])})

    def _load_bag(self, index: int) -> torch.Tensor:
        if index in self._cache:
            return self._cache[index]
        bag = torch.from_numpy(read_slide_features(self.data[index]["features"], with_thumbnail=False).features).T
        if bag.nbytes <= self._free_bytes:
            self._cache[index], self._free_bytes = bag, self._free_bytes - bag.nbytes
        return bag


def collate_bags(items: Sequence[dict]) -> dict[str, torch.Tensor]:
    """Stack bags of different sizes by repeating the patches of the smaller ones, which pooling barely depends on."""
    patch_count = max(item["image"].shape[1] for item in items)
    bags = [item["image"].T for item in items]
    padded = [bag if len(bag) == patch_count else bag[torch.arange(patch_count) % len(bag)] for bag in bags]
    return {"image": torch.stack(padded).transpose(1, 2), "label": torch.tensor([item["label"] for item in items])}
