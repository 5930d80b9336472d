"""Run a 2D network on 2D images, and on volumes slice by slice."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.inferers import Inferer, SimpleInferer, sliding_window_inference
from monai.utils import convert_to_dst_type

from monai_ext.data import SliceView
from monai_ext.data.views.slices import add_context, resize_slices

__all__ = ["SlicewiseInferer"]

BATCH_PIXELS = 2**18
MAX_WINDOW_SIDE = 1024


class SlicewiseInferer(Inferer):
    """Predict class probabilities on the input's grid, for (B, C, H, W) images or (B, C, X, Y, Z) volumes.

    Unlike MONAI's ``SliceInferer``, it derives the slicing axis from the affine and accepts slices of any size.

    Args:
        zoom: see `SliceView.working_size`.
        spacing: see `SliceView.working_size`.
        side: see `SliceView.working_size`.
        mirror: also predict each slice flipped along `mirror_axes`, and average.
        mirror_axes: 0 is a slice's rows and 1 its columns; both together rotate it by 180 degrees.
        context: also pass the neighboring slices, stacked by `add_context`. The first and last slice replicate
            themselves as the missing neighbor.
        forward: calls the network on a batch of slices.
    """

    def __init__(
        self,
        zoom: float = 1.0,
        spacing: float | None = None,
        side: int | None = None,
        mirror: bool = False,
        mirror_axes: Sequence[int] = (0, 1),
        context: bool = False,
        forward: Inferer | None = None,
    ) -> None:
        self.scale, self.context, self.forward = (zoom, spacing, side), context, forward or SimpleInferer()
        self.flips = [axis + 2 for axis in mirror_axes] if mirror else []

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
        if inputs.ndim not in (4, 5):
            raise ValueError(f"expected (B, C, H, W) or (B, C, X, Y, Z), got {tuple(inputs.shape)}")
        results = [self._predict_image(image, lambda batch: self.forward(batch, network)) for image in inputs]
        return convert_to_dst_type(results[0][None] if len(results) == 1 else torch.stack(results), inputs)[0]

    def _predict_image(self, image: torch.Tensor, network: Callable) -> torch.Tensor:
        view = SliceView.of(image)
        slices = view.slices(image)
        size = view.working_size(slices.shape[2:], *self.scale)
        batch_size, result = max(1, BATCH_PIXELS // (size[0] * size[1])), None
        for start in range(0, len(slices), batch_size):
            batch = slices[start : start + batch_size]
            if self.context:
                index = torch.arange(start, start + len(batch), device=batch.device)
                batch = add_context(batch, *(slices[(index + step).clamp(0, len(slices) - 1)] for step in (-1, 1)))
            batch = resize_slices(view.upright(batch), size)
            probabilities = _predict_probabilities(batch, network)
            if self.flips:
                mirrored = _predict_probabilities(batch.flip(self.flips), network).flip(self.flips)
                probabilities = (probabilities + mirrored) / 2
            if result is None:
                result = probabilities.new_empty(probabilities.shape[1], *image.shape[1:])
            probabilities = resize_slices(probabilities, list(slices.shape[2:]))
            view.slices(result)[start : start + batch_size] = view.upright(probabilities)
        assert result is not None
        return result


def _predict_probabilities(batch: torch.Tensor, network: Callable) -> torch.Tensor:
    if max(batch.shape[2:]) <= MAX_WINDOW_SIDE:
        return network(batch).softmax(1)
    window = [min(length, MAX_WINDOW_SIDE) for length in batch.shape[2:]]
    logits: Any = sliding_window_inference(batch, window, 1, network, overlap=0.125, mode="gaussian")
    return logits.softmax(1)
