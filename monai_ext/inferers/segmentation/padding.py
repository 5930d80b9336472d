"""Run a network that accepts only certain sizes on an input of any size."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.inferers import Inferer, SimpleInferer
from torch.nn import functional

from monai_ext.data import InputError
from monai_ext.networks import DilatedDenseUNet, DilatedDenseVNet
from monai_ext.networks.blocks import crop_to_size

__all__ = ["PaddingInferer", "choose_size_multiple", "choose_window_voxels"]

DEFAULT_SIZE_MULTIPLE = 32  # five stride-2 levels, as in SwinUNETR
LARGE_WINDOW_VOXELS = 2**20


def choose_size_multiple(network: torch.nn.Module) -> int:
    """Return 1 for networks that pad their input, and otherwise 32, which suits MONAI's segmentation networks."""
    return 1 if isinstance(network, DilatedDenseUNet | DilatedDenseVNet) else DEFAULT_SIZE_MULTIPLE


def choose_window_voxels(network: torch.nn.Module) -> int | None:
    """Return the `window_voxels` of a `VolumeInferer`: None for a network that may depend on its patch size."""
    return LARGE_WINDOW_VOXELS if isinstance(network, DilatedDenseVNet) else None


class PaddingInferer(Inferer):
    """Pad (B, C, *size) inputs with zeros at the end of each axis, and crop the padding from the network's outputs.

    Args:
        size_multiple: the network's input lengths must be multiples of it.
        forward: calls the network on the padded batch.
    """

    def __init__(self, size_multiple: int = DEFAULT_SIZE_MULTIPLE, forward: Inferer | None = None) -> None:
        if not (isinstance(size_multiple, int) and size_multiple >= 1):
            raise InputError(f"size_multiple must be a positive integer, got {size_multiple!r}")
        self.size_multiple, self.forward = size_multiple, forward or SimpleInferer()

    def compute_padded_size(self, size: Sequence[int]) -> list[int]:
        """Compute the spatial size that the network receives for an input of `size`."""
        padded_size = [length + -length % self.size_multiple for length in size]
        if self.size_multiple > 1 and max(padded_size) == self.size_multiple:
            padded_size[-1] *= 2  # instance norm rejects a coarsest level of a single pixel
        return padded_size

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> Any:
        size = list(inputs.shape[2:])
        padded_size = self.compute_padded_size(size)
        if padded_size == size:
            return self.forward(inputs, network, *args, **kwargs)
        padding = [side for length, padded in zip(size, padded_size, strict=True) for side in (padded - length, 0)]
        outputs = self.forward(functional.pad(inputs, padding[::-1]), network, *args, **kwargs)

        def crop_output(output: torch.Tensor) -> torch.Tensor:
            # A level of deep supervision has a lower resolution, or additional leading axes.
            axes = zip(size, padded_size, output.shape[-len(size) :], strict=True)
            lengths = [-(-length * output_length // padded) for length, padded, output_length in axes]
            return crop_to_size(output, [*output.shape[2 : -len(size)], *lengths])

        return crop_output(outputs) if isinstance(outputs, torch.Tensor) else list(map(crop_output, outputs))
