"""Collect a classifier's features during an evaluation, for the t-SNE figure of its report."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from matplotlib.figure import Figure
from monai.transforms import ResizeWithPadOrCrop
from torch import nn
from torch.nn import functional

from monai_ext.data import LazySpectra
from monai_ext.networks import adapt_patch_classifier, extract_features
from monai_ext.utils.distributed import gather_by_index
from monai_ext.visualize.embedding import MAX_POINTS, plot_feature_embedding, sample_balanced_indices

__all__ = ["FeatureEmbedding", "PatchFeatureEmbedding", "SpectraFeatureEmbedding"]

MAX_CHANNELS = 16_384
MAX_PATCHES_PER_SLIDE = 24
Samples = Iterator[tuple[torch.Tensor, int]]


class FeatureEmbedding:
    """Keep the features of a class-balanced sample of a `CaseEvaluator`'s cases. `ReportWriter` plots their t-SNE.

    The features are the input of the network's last linear layer. Longer vectors than 16,384 values are pooled to
    that length. A case has one ``image`` and a class name or index as ``label``; subclasses sample several inputs.

    Args:
        classes: the class names.
        max_points: the number of samples, which bounds the time and the memory.
    """

    def __init__(self, classes: Sequence[str], max_points: int = MAX_POINTS) -> None:
        self.classes, self.max_points = list(classes), max_points
        self._samples: dict[int, list[tuple[np.ndarray, int]]] = {}
        self._case_indices: set[int] = set()

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._select_cases)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect_features)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._gather_samples)

    def plot_figures(self) -> dict[str, Figure]:
        """Return the figure by its caption, or nothing if there are too few samples."""
        samples = [sample for case_samples in self._samples.values() for sample in case_samples]
        if len({len(features) for features, _ in samples}) != 1:
            return {}
        features, labels = map(np.array, zip(*samples, strict=True))
        figure = plot_feature_embedding(features, labels, self.classes, self.max_points)
        return {"t-SNE of the network's features": figure} if figure else {}

    def sample_inputs(self, item: dict[str, Any], count: int) -> Samples:
        """Yield up to `count` network inputs of the evaluated case `item`, each with its class index."""
        label, names = item["label"], [name.casefold() for name in self.classes]
        if isinstance(label, str):
            label = self.classes.index(label) if label in self.classes else names.index(label.casefold())
        yield item["image"], int(label)

    def compute_features(self, network: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        """Return the (B, channels) features of a batch of `inputs`."""
        return extract_features(network, inputs)

    def _select_cases(self, engine: Any) -> None:
        # A case with several classes has a file or an array as its label.
        labels = [case.get("label") for case in engine.dataset.data]
        groups = [str(label) if isinstance(label, str | int) else "" for label in labels]
        self._samples, self._case_indices = {}, set(sample_balanced_indices(groups, self.max_points).tolist())

    @torch.no_grad()
    def _collect_features(self, engine: Any) -> None:
        if engine.state.output is None or engine.state.batch not in self._case_indices:
            return
        samples = self._samples[engine.state.batch] = []
        count = math.ceil(self.max_points / len(self._case_indices))
        for image, label in self.sample_inputs(engine.state.output, count):
            inputs = image.as_subclass(torch.Tensor)[None].to(engine.state.device)
            features = self.compute_features(engine.network, inputs).float().cpu()
            if features.shape[1] > MAX_CHANNELS:
                features = functional.adaptive_avg_pool1d(features, MAX_CHANNELS)
            samples.append((features[0].numpy().copy(), label))

    def _gather_samples(self) -> None:
        self._samples = gather_by_index(self._samples)


class SpectraFeatureEmbedding(FeatureEmbedding):
    """A `FeatureEmbedding` of the labeled spectra that got a class."""

    def sample_inputs(self, item: dict[str, Any], count: int) -> Samples:
        labels, spectra = np.asarray(item["label"]), item["image"]
        rows = np.flatnonzero((labels >= 0) & item["pred"].isfinite().all(1).cpu().numpy())
        if len(rows := rows[sample_balanced_indices(labels[rows], count)]):
            inputs = spectra.read(rows) if isinstance(spectra, LazySpectra) else spectra[rows]
            yield from zip(inputs, labels[rows].tolist(), strict=True)


class PatchFeatureEmbedding(FeatureEmbedding):
    """A `FeatureEmbedding` of the descriptor f_h of patch files, and of up to 24 patches of each annotated slide.

    Args:
        classes: the class names.
        load_patch: a `LoadPatchd`, which reads a slide's patch at a ``centre``.
        patch_size: the network's patch size in pixels.
        max_points: see `FeatureEmbedding`.
    """

    def __init__(
        self, classes: Sequence[str], load_patch: Callable[[dict], dict], patch_size: int, max_points: int = MAX_POINTS
    ) -> None:
        super().__init__(classes, max_points)
        self.load_patch, self.patch_size = load_patch, patch_size
        self.fit_patch = ResizeWithPadOrCrop((patch_size, patch_size), mode="symmetric")

    def sample_inputs(self, item: dict[str, Any], count: int) -> Samples:
        if "heatmap" not in item:
            yield from super().sample_inputs(item, count)
        elif annotation := item.get("truth"):
            heatmap = item["heatmap"]
            labels = heatmap.sample(annotation.labels, annotation.step)
            cells = np.flatnonzero(heatmap.tissue & (labels >= 0))
            for cell in cells[sample_balanced_indices(labels.flat[cells], min(count, MAX_PATCHES_PER_SLIDE))]:
                center = (np.array(np.unravel_index(cell, labels.shape)) + 0.5) * heatmap.step
                patch = {"image": item["image"], "mpp": item.get("mpp"), "centre": tuple(center.tolist())}
                yield self.load_patch(patch)["image"], int(labels.flat[cell])

    def compute_features(self, network: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        patches = torch.stack([self.fit_patch(patch).as_subclass(torch.Tensor) for patch in inputs])
        return adapt_patch_classifier(network, self.patch_size).describe(patches).high
