"""Figures of what a needle network has learned: the Deconvnet view, and the t-SNE of the CNN's features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from nibabel.affines import apply_affine

from monai_ext.data.views.needle import get_affine_in_mm
from monai_ext.inferers import MultiSliceInferer, NeedleInferer
from monai_ext.networks import MultiSliceFCN, TriplanarCNN, project_features
from monai_ext.ops.needle.grids import VIEW_AXES, sample_grids
from monai_ext.ops.needle.shape import compute_view_frame, get_beam_index, normalize_vectors
from monai_ext.transforms.needle.intensity import compress_echoes
from monai_ext.visualize.embedding import plot_feature_embedding

SLICE_SIZE = 64
MAX_LAYERS = 7
VOXELS_PER_CLASS = 40  # per volume


def plot_needle_features(
    items: Sequence[Mapping[str, Any]], network: torch.nn.Module, inferer: NeedleInferer
) -> dict[str, Figure]:
    """Return the figures that apply to `network`, by caption, for `items` from `LoadNeedleCase` that have a needle."""
    figures: dict[str, Figure | None] = {}
    if items and isinstance(network, TriplanarCNN | MultiSliceFCN):
        caption = (
            "Deconvnet: the strongest feature map of each convolution, projected back to a plane through the needle"
        )
        figures[caption] = _plot_projections(items[0], network, inferer)
    if items and isinstance(network, TriplanarCNN):
        figures["t-SNE of the first dense layer, for voxels of those cases"] = _plot_embedding(items, network, inferer)
    return {caption: figure for caption, figure in figures.items() if figure}


def _sample_inputs(
    item: Mapping[str, Any], centers: np.ndarray, steps: np.ndarray, shape: Sequence[int], network: torch.nn.Module
) -> torch.Tensor:
    """Sample (N, *shape) network inputs around `centers`, on grids with (N, 3, 3) `steps`; both are in mm."""
    inverse = np.linalg.inv(get_affine_in_mm(item["image"]))
    grids = sample_grids(item["image"].numpy()[0], apply_affine(inverse, centers), steps @ inverse[:3, :3].T, shape)
    return torch.from_numpy(compress_echoes(grids)).to(next(network.parameters()).device)


def _sample_planes(
    item: Mapping[str, Any], centers: np.ndarray, axes: np.ndarray, network: TriplanarCNN
) -> torch.Tensor:
    steps, size = np.tile(axes[np.array(VIEW_AXES)], (len(centers), 1, 1)), network.size
    return _sample_inputs(item, centers.repeat(3, 0), steps, (1, size, size), network).reshape(-1, 3, size, size)


def _plot_projections(item: Mapping[str, Any], network: torch.nn.Module, inferer: NeedleInferer) -> Figure:
    needle = item["targets"][0]
    axes = inferer.spacing * compute_view_frame(needle, get_affine_in_mm(item["image"]), inferer.beam_axis)
    center = needle.at(np.array([max(needle.length / 2, needle.length - 8)]))
    if isinstance(network, TriplanarCNN):
        inputs, channel = _sample_planes(item, center, axes, network), 2
    else:
        stack = inferer.dense if isinstance(inferer.dense, MultiSliceInferer) else MultiSliceInferer()
        steps, channel = axes[[2, 0, 1]] * [[stack.gap], [1], [1]], stack.slices // 2
        inputs = _sample_inputs(item, center, steps[None], (stack.slices, SLICE_SIZE, SLICE_SIZE), network)
    # With a filter bank per plane, the layers of the other planes do not depend on the displayed one.
    projections = [plane for batch in project_features(network, inputs) if (plane := batch[0, channel].cpu()).any()]
    layers = np.linspace(0, len(projections) - 1, min(MAX_LAYERS, len(projections))).round().astype(int)
    figure = Figure(figsize=(11, 0.4 + 11 / max(4, len(layers) + 1)), layout="constrained")
    panels = {"Input": inputs[0, channel].cpu()} | {f"Layer {index + 1}": projections[index] for index in layers}
    for panel, (title, plane) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        panel.imshow(plane.numpy(), "gray")
        panel.set(title=title, xticks=[], yticks=[])
    return figure


@torch.no_grad()
def _plot_embedding(items: Sequence[Mapping[str, Any]], network: TriplanarCNN, inferer: NeedleInferer) -> Figure | None:
    rng, features, labels = np.random.default_rng(0), [], []
    for item in items:
        affine, is_needle = get_affine_in_mm(item["image"]), item["label"].numpy()[0] > 0
        axes = inferer.spacing * normalize_vectors(affine[:3, :3].T)[list(VIEW_AXES[get_beam_index(inferer.beam_axis)])]
        for label, mask in enumerate(((item["image"].numpy()[0] > 0) & ~is_needle, is_needle)):
            if len(indices := np.flatnonzero(mask)):
                voxels = np.column_stack(np.unravel_index(rng.choice(indices, VOXELS_PER_CLASS), mask.shape))
                planes = _sample_planes(item, apply_affine(affine, voxels), axes, network)
                features.append(network.head[:2](network.compute_plane_features(planes)).cpu().numpy())
                labels += [label] * len(voxels)
    return plot_feature_embedding(np.concatenate(features), np.array(labels), ["background", "needle"])
