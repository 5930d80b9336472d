"""A dataset of training patches that are cached on first access."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from monai.data import Dataset

__all__ = ["LazyPatchDataset"]


class LazyPatchDataset(Dataset):
    """The patches of `sample_patches`, as ``image``, ``label`` and ``index``.

    MONAI's `CacheDataset` would load all patches in advance, although a short run samples only some.

    Args:
        data: the patch dictionaries.
        load: a deterministic, thread-safe transform that loads a patch's ``image``.
        transform: the augmentation, which is applied on every access.
        cache_mb: the maximum cache size per worker, in MB.
    """

    def __init__(self, data: Sequence[dict], load: Callable, transform: Callable, cache_mb: float = 1024) -> None:
        super().__init__(data, transform)
        self.load = load
        # The level-0 (y, x) positions that replace those in `data`, or NaN. Loader workers see changes to them.
        self.moved_centers = torch.full((len(data), 2), torch.nan, dtype=torch.float64).share_memory_()
        self._cache: dict[int, Any] = {}
        self._free_bytes = cache_mb * 2**20

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Load a DataLoader's batch in threads. The augmentation runs sequentially, so that it stays reproducible."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(map(self._cache_and_augment, indices, pool.map(self._load_image, indices)))

    def _transform(self, index: int) -> Any:  # the hook that subclasses of MONAI's Dataset override
        return self._cache_and_augment(index, self._load_image(index))

    def _load_image(self, index: int) -> Any:
        if not math.isnan((center := self.moved_centers[index].tolist())[0]):
            return self.load({**self.data[index], "centre": tuple(center)})["image"]
        return self._cache[index] if index in self._cache else self.load(self.data[index])["image"]

    def _cache_and_augment(self, index: int, image: Any) -> Any:
        if index not in self._cache and image.nbytes <= self._free_bytes:
            self._cache[index] = image
            self._free_bytes -= image.nbytes
        return self.transform({"image": image, "label": self.data[index]["label"], "index": index})
