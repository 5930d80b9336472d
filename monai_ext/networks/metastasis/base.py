"""The network interface of whole-slide inference."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

__all__ = ["PatchClassifier", "PatchDescription"]

LOW_CHANNELS, HIGH_CHANNELS = 768, 32
PATCH_BATCH_PIXELS = 2**19


class PatchDescription(NamedTuple):
    """For N patches: the (N, classes) logits, and the descriptors f_l (N, 768) and f_h (N, 32)."""

    logits: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor


class PatchClassifier(nn.Module, ABC):
    """Classifies (B, 3, H, W) RGB patches with values from 0 to 255 into classes, by default normal and tumor.

    Args:
        patch_size: the patch size in pixels.
        stride: the distance in pixels between the patches of a heatmap.
    """

    def __init__(self, patch_size: int, stride: int) -> None:
        super().__init__()
        self.patch_size, self.stride = patch_size, stride

    @abstractmethod
    def describe(self, patches: torch.Tensor) -> PatchDescription:
        """Return the logits and descriptors of each patch."""

    def load_pretrained(self) -> None:
        """Download and load ImageNet weights, if the network has any."""

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.describe(patches).logits

    def classify_orientations(self, patch: torch.Tensor) -> torch.Tensor:
        """Return the (8, classes) logits of `list_orientations` of a (3, H, W) patch, resized by `pad_by_mirroring`."""
        return self.describe(torch.stack(list_orientations(pad_by_mirroring(patch, [self.patch_size] * 2)))).logits

    def describe_region(self, region: torch.Tensor, wanted: torch.Tensor | None = None) -> PatchDescription:
        """Describe the patches that lie every `stride` pixels in a (3, H, W) region, in row order.

        This default evaluates each patch separately, which is valid for any network.

        Args:
            region: the pixels; the first patch starts at (0, 0).
            wanted: (rows, columns) bool; only these patches are described.
        """
        patches = region.unfold(1, self.patch_size, self.stride).unfold(2, self.patch_size, self.stride).movedim(0, 2)
        cells = (torch.ones(patches.shape[:2]) if wanted is None else wanted).nonzero()
        batches = cells.split(max(1, PATCH_BATCH_PIXELS // self.patch_size**2))
        parts = [self.describe(patches[batch[:, 0], batch[:, 1]]) for batch in batches]
        return PatchDescription(*map(torch.cat, zip(*parts, strict=True)))


def pad_by_mirroring(patch: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return the centered `shape` pixels of a (3, H, W) patch that is repeatedly mirrored at its edges."""
    for axis, size in enumerate(shape, 1):
        side = patch.shape[axis]
        positions = (torch.arange(size, device=patch.device) + (side - size) // 2) % (2 * side)
        patch = patch.index_select(axis, torch.minimum(positions, 2 * side - 1 - positions))
    return patch


def list_orientations(patch: torch.Tensor) -> list[torch.Tensor]:
    """Return the four flips of a (3, H, W) patch, and then those of its transpose."""
    return [view.flip(axes) for view in (patch, patch.mT) for axes in ((), (2,), (1,), (1, 2))]
