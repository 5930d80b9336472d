"""The labeled spectra of many files as one dataset."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import Dataset

from monai_ext.data.datasets.lazy_spectra import LazySpectra
from monai_ext.data.readers.masks import BINARY_VALUES, STRAY_PIXELS
from monai_ext.data.readers.spectra.labels import normalize_label
from monai_ext.utils.errors import InputError
from monai_ext.utils.progress import track_progress

__all__ = ["SpectrumDataset"]

logger = logging.getLogger(__name__)

UNLABELED = -1
BINARY_LABELS = frozenset(map(str, BINARY_VALUES))


def get_class_indices(case: Mapping[str, Any], labels: Sequence[str]) -> np.ndarray:
    """Return the index in `labels` of each of the case's ``pixel_labels``.

    A mask value of 0 maps to `UNLABELED` unless it is a class.
    """
    index_by_label = ({"0": UNLABELED} if case.get("has_mask") else {}) | {
        normalize_label(label): index for index, label in enumerate(labels)
    }
    unique_labels, inverse = np.unique(case["pixel_labels"], return_inverse=True)
    source = case.get("label_file", case["image"])
    if case.get("has_mask"):
        index_by_label |= (
            dict.fromkeys(BINARY_LABELS, index_by_label["1"]) if index_by_label.keys() == {"0", "1"} else {}
        )
        for name, count in zip(unique_labels.tolist(), np.bincount(inverse), strict=True):
            if name not in index_by_label and count <= STRAY_PIXELS:
                logger.warning("%s: %d pixels have the rare value %s and are ignored.", source, count, name)
                index_by_label[name] = UNLABELED
    if unknown := [name for name in unique_labels.tolist() if normalize_label(name) not in index_by_label]:
        raise InputError(f"{source}: has the class {unknown[0]!r}, but the model's classes are {', '.join(labels)}")
    indices = np.array([index_by_label[normalize_label(name)] for name in unique_labels.tolist()])
    if (indices == UNLABELED).all():
        raise InputError(f"{source}: has no labeled pixel: the mask is 0 at every measured pixel")
    return indices[inverse]


class _Storage(NamedTuple):
    cache: torch.Tensor  # (spectra, bins)
    uncached: dict[int, LazySpectra]  # by case index
    case: np.ndarray  # the case index of each item
    row: np.ndarray  # each item's row in the cache, or in its case's spectra
    label: np.ndarray


class SpectrumDataset(Dataset):
    """The labeled, non-empty spectra of many cases. An item has ``image`` (1, bins) and the class index ``label``.

    Cases are cached in memory up to `cache_gb`; the others are read from their files on each access.

    Args:
        data: the result of `read_spectra_cases`.
        load: returns a case with ``image`` as `LazySpectra` and ``label`` as class indices, like `LoadSpectrad`.
        transform: a dictionary transform, applied once to a whole batch's ``image`` (spectra, bins).
        cache_gb: the maximum cache size in GB.
        batched: return collated batches to a `DataLoader` with ``collate_fn=dict``, which is several times faster.
        jitter: a `RandSpectrumJitter`. It runs before `transform` and reads directly from the cache, avoiding a copy.
    """

    def __init__(
        self,
        data: Sequence[dict],
        load: Callable[[dict], dict],
        transform: Callable | None = None,
        cache_gb: float = 2.0,
        batched: bool = False,
        jitter: Callable | None = None,
    ) -> None:
        super().__init__(data, transform)
        self.load, self.cache_gb, self.batched, self.jitter = load, cache_gb, batched, jitter

    @cached_property
    def _storage(self) -> _Storage:
        cache, cached_count, uncached, items = torch.empty(0, 0), 0, {}, [np.empty((3, 0), int)]
        file_by_class: dict[int, Any] = {}  # one example per class, for the error message
        for index, case in enumerate(track_progress(self.data, "Reading spectra")):
            item = self.load(case)
            all_spectra, rows = item["image"], np.flatnonzero(item["label"] != UNLABELED)
            if index == 0:
                capacity = min(
                    self.cache_gb * 1e9 / (4 * len(all_spectra.axis)), sum(len(entry["pixels"]) for entry in self.data)
                )
                cache = torch.from_numpy(np.empty((int(capacity), len(all_spectra.axis)), np.float32))
            spectra = all_spectra.select(rows)
            labels, rows = item["label"][rows], np.arange(len(rows))
            if cached_count + len(rows) <= len(cache):
                for chunk in spectra.chunks():
                    cache[cached_count : cached_count + len(rows)][chunk] = spectra.read(chunk)[:, 0]
                rows, cached_count = rows + cached_count, cached_count + len(rows)
            else:
                uncached[index] = spectra
                for chunk in spectra.chunks():
                    spectra.resampled(chunk)  # updates is_empty
            spectra.source.close()
            if spectra.is_empty.any():
                empty_count = spectra.is_empty.sum()
                logger.warning("%s: %d labeled spectra have no signal and are skipped.", case["image"], empty_count)
            items.append(np.stack([np.full(len(rows), index), rows, labels])[:, ~spectra.is_empty])
            file_by_class |= dict.fromkeys(np.unique(labels).tolist(), case["image"])
        storage = _Storage(cache, uncached, *np.concatenate(items, 1))
        if empty_classes := file_by_class.keys() - set(storage.label.tolist()):
            label = min(empty_classes)
            raise InputError(f"{file_by_class[label]}: class index {label} has no spectrum with signal in any file")
        return storage

    @property
    def labels(self) -> np.ndarray:
        """The class index of each item."""
        return self._storage.label

    @property
    def patients(self) -> np.ndarray:
        """The patient index of each item."""
        return np.unique([case["patient"] for case in self.data], return_inverse=True)[1][self._storage.case]

    @property
    def weights(self) -> np.ndarray:
        """Sampling weights that balance the classes, and the patients within each class."""
        pairs = np.column_stack([self.labels, self.patients])
        pairs, inverse, counts = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
        return 1 / (counts[inverse.ravel()] * np.bincount(pairs[:, 0])[self.labels])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> dict[str, torch.Tensor]:
        return {key: values[0] for key, values in self.batch([index]).items()}

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self.batch(indices) if self.batched else [self[index] for index in indices]

    def batch(self, indices: Sequence[int] | np.ndarray, augment: bool = True) -> dict[str, torch.Tensor]:
        """Return the items at `indices` as ``image`` (items, 1, bins) and ``label`` (items,)."""
        storage, indices = self._storage, np.asarray(indices)
        spectra, rows = storage.cache, storage.row[indices]
        if storage.uncached:
            spectra = torch.cat(list(map(self._read_spectrum, storage.case[indices].tolist(), rows.tolist())))
            rows = np.arange(len(rows))
        if augment and self.jitter:
            image = self.jitter(spectra, rows=rows)
        else:
            image = spectra.index_select(0, torch.from_numpy(rows))
        if augment and self.transform is not None:
            image = self.transform({"image": image})["image"]
        return {"image": image.unsqueeze(1), "label": torch.from_numpy(storage.label[indices])}

    def sample(self, values: int = 2**27) -> dict[str, torch.Tensor]:
        """Return an unaugmented `batch` of all items, or of a subset with about `values` intensity values.

        The subset is drawn with `weights`, so rare classes and patients with few spectra are retained preferentially.
        """
        limit = max(2, values // self._storage.cache.shape[1])
        selected = np.sort(np.argsort(np.random.default_rng(0).exponential(1 / self.weights))[:limit])
        return self.batch(selected, augment=False)

    def _read_spectrum(self, case: int, row: int) -> torch.Tensor:
        if (spectra := self._storage.uncached.get(case)) is None:
            return self._storage.cache[row : row + 1]
        values = spectra.read(slice(row, row + 1))[0]
        spectra.source.close()  # the file count may exceed the limit on open files
        return values
