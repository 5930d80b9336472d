"""A dataset of training slices that are preprocessed once."""

import math
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from torch.nn import functional

from monai_ext.data.datalist.cases import map_cases
from monai_ext.data.datasets.mapped_array import MappedArray
from monai_ext.data.views.slices import SliceView, add_context, resize_slices

__all__ = ["SliceDataset"]


class SliceDataset(Dataset):
    """The slices of all cases, as ``image`` (C, H, W), ``label`` (1, H, W) and ``index``.

    They are stored in an unnamed temporary file, so the data may exceed the memory and needs no cleanup.

    Args:
        data: the cases, as `read_cases` returns them.
        load: reads and normalizes a case's ``image`` and ``label``.
        transform: the augmentation, applied each time a slice is sampled.
        zoom: see `SliceView.working_size`.
        spacing: see `SliceView.working_size`.
        side: see `SliceView.working_size`.
        context: add the neighboring slices as channels; see `add_context`.
        lesion_share: the minimum fraction of the `weights` that is assigned to slices with a lesion.

    Attributes:
        weights: sampling weights for a `WeightedRandomSampler`. A case's total weight is proportional to the square
            root of its slice count. A slice whose pixels are all ignored is never sampled.
    """

    def __init__(
        self,
        data: Sequence[dict],
        load: Callable[[dict], dict],
        transform: Callable | None = None,
        zoom: float = 1.0,
        spacing: float | None = None,
        side: int | None = None,
        context: bool = False,
        lesion_share: float = 0.75,
    ) -> None:
        super().__init__(data, transform)
        self.scale, self.context = (zoom, spacing, side), context
        self._slice_records: list[tuple[int, tuple[int, ...], int]] = []  # case offset, case shape, slice index
        with tempfile.TemporaryFile() as file:
            signs = map_cases(lambda case: self._write_case(load(case), file), data, "Preparing")
            self._cache = MappedArray(file, np.float16)
        self.weights = np.zeros(len(self))
        if signs:
            all_signs = np.concatenate(signs)
            lesion_share = max(lesion_share, int(np.sum(all_signs > 0)) / max(1, int(np.sum(all_signs >= 0))))
        for sign, fraction in ((1, lesion_share), (0, 1 - lesion_share)):
            weights = [(case_signs == sign) / max(1, np.sum(case_signs == sign)) ** 0.5 for case_signs in signs]
            if total := sum(weight.sum() for weight in weights):
                self.weights += fraction * np.concatenate(weights) / total

    def __len__(self) -> int:
        return len(self._slice_records)

    def _transform(self, index: int) -> Any:
        offset, shape, slice_index = self._slice_records[index]
        stack = self._cache.values[offset : offset + math.prod(shape)].reshape(shape)
        slice_indices = np.clip(slice_index + np.array([0, -1, 1] if self.context else [0]), 0, len(stack) - 1)
        values = torch.from_numpy(stack[slice_indices]).float()
        image = add_context(*values[:, :-1]) if self.context else values[0, :-1]
        return self.transform({"image": image, "label": values[0, -1:], "index": index})

    def _write_case(self, item: dict, file: Any) -> np.ndarray:
        """Store the slices of `item`. Return 1 for each slice with a lesion, -1 if it is all ignored, and else 0."""
        view = SliceView.of(item["image"])
        images, labels = view.slices(item["image"]), view.slices(item["label"])
        size = view.working_size(images.shape[2:], *self.scale)
        shape = (len(images), images.shape[1] + 1, *size)
        self._slice_records += [(file.tell() // 2, shape, slice_index) for slice_index in range(len(images))]
        signs = []
        for image, label in zip(images.split(1), labels.split(1), strict=True):
            label = functional.interpolate(view.upright(label).float(), size, mode="nearest-exact")
            values = torch.cat([resize_slices(view.upright(image), size), label], dim=1)[0].half()
            file.write(values.numpy().tobytes())
            signs.append(int(label.max().sign()))
        return np.array(signs)
