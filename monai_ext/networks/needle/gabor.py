"""The handcrafted baseline of the needle networks: a linear classifier of 3D Gabor responses."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

__all__ = ["GaborClassifier"]


class GaborClassifier(nn.Module):
    """The Gabor baseline of *Deep Learning Techniques for Multi-Dimensional Medical Image Analysis*, Table 4.2.

    Fixed complex 3D Gabor wavelets in 13 directions filter a stack of slices, and logistic regression classifies each
    voxel of the center slice. The magnitudes and real parts are sorted over the directions, for rotation invariance.
    It replaces `MultiSliceFCN`, and has its shapes: (N, in_channels, H, W) to logits (N, out_channels, H, W).

    The thesis only cites this method, as supervised classification of Gabor responses, with one model per needle gauge.
    The wavelets, the sorting and the classifier are therefore our choices, and one model serves all gauges.

    Args:
        in_channels: number of slices, which is also the side of the wavelets; must be odd.
        out_channels: number of classes.
        wavelengths: the wavelengths in voxels. The Gaussian envelope's standard deviation is 0.35 of each.
    """

    wavelets: torch.Tensor

    def __init__(self, in_channels: int = 9, out_channels: int = 2, wavelengths: Sequence[float] = (4.0, 7.0)) -> None:
        super().__init__()
        if in_channels % 2 == 0 or not wavelengths or min(wavelengths) < 2:
            raise ValueError(
                f"expected odd in_channels and wavelengths of at least 2; got {in_channels}, {wavelengths}"
            )
        self.out_channels = out_channels
        wavelets = torch.stack([_build_wavelets(in_channels, wavelength) for wavelength in wavelengths])
        self.register_buffer("wavelets", torch.stack([wavelets.real, wavelets.imag]), persistent=False)
        feature_count = 2 * wavelets.shape[0] * wavelets.shape[1] + 1
        self.classifier = nn.Sequential(
            nn.BatchNorm2d(feature_count, affine=False), nn.Conv2d(feature_count, out_channels, 1)
        )

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        center = slices.shape[1] // 2
        padded = functional.pad(slices, [center] * 4, mode="replicate")
        responses = functional.conv2d(padded, self.wavelets.flatten(0, 2)).float()
        real, imaginary = responses.unflatten(1, self.wavelets.shape[:3]).unbind(1)
        features = torch.cat([real, torch.hypot(real, imaginary)], 1).sort(2)[0].flatten(1, 2)
        return self.classifier(torch.cat([features, slices[:, center, None]], 1))


def _build_wavelets(size: int, wavelength: float) -> torch.Tensor:
    """Return (13, size, size, size) complex wavelets with zero mean, along the axes and diagonals of a cube."""
    vectors = [vector for vector in itertools.product((-1.0, 0.0, 1.0), repeat=3) if vector > (0, 0, 0)]
    offsets = torch.arange(size) - (size - 1) / 2
    points = torch.cartesian_prod(offsets, offsets, offsets)
    envelope = torch.softmax(-points.square().sum(1) / (2 * (0.35 * wavelength) ** 2), 0)
    carriers = torch.exp(2j * math.pi / wavelength * (functional.normalize(torch.tensor(vectors)) @ points.T))
    return (envelope * (carriers - (envelope * carriers).sum(1, keepdim=True))).reshape(-1, size, size, size)
