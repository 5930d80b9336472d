"""An ensemble of patch classifiers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from monai_ext.networks.metastasis.base import PatchClassifier, PatchDescription
from monai_ext.networks.metastasis.pooled import crop_margin

__all__ = ["PatchEnsemble"]


class PatchEnsemble(PatchClassifier):
    """Returns its members' mean logits and the first one's descriptors. Each member receives a center crop.

    In training mode the output is (B, classes, members), so that `PatchLoss` trains each member independently.

    Args:
        members: classifiers with equal strides, and patch sizes that are all even or all odd.
    """

    def __init__(self, members: Sequence[PatchClassifier]) -> None:
        if len({(member.stride, member.patch_size % 2) for member in members}) != 1:
            geometries = [(member.stride, member.patch_size) for member in members]
            raise ValueError(f"members must have equal strides and patch sizes of equal parity, got {geometries}")
        super().__init__(max(member.patch_size for member in members), members[0].stride)
        self.members: Any = nn.ModuleList(members)

    def load_pretrained(self) -> None:
        for member in self.members:
            member.load_pretrained()

    def describe(self, patches: torch.Tensor) -> PatchDescription:
        return _merge_descriptions(self._describe_members(patches))

    def classify_orientations(self, patch: torch.Tensor) -> torch.Tensor:
        return torch.stack([member.classify_orientations(patch) for member in self.members]).mean(0)

    def describe_region(self, region: torch.Tensor, wanted: torch.Tensor | None = None) -> PatchDescription:
        crops = ((member, crop_margin(region, (self.patch_size - member.patch_size) // 2)) for member in self.members)
        return _merge_descriptions([member.describe_region(crop, wanted) for member, crop in crops])

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        logits = torch.stack([description.logits for description in self._describe_members(patches)], -1)
        return logits if self.training else logits.mean(-1)

    def _describe_members(self, patches: torch.Tensor) -> list[PatchDescription]:
        return [
            member.describe(crop_margin(patches, max(patches.shape[-1] - member.patch_size, 0) // 2))
            for member in self.members
        ]


def _merge_descriptions(descriptions: list[PatchDescription]) -> PatchDescription:
    logits = torch.stack([description.logits for description in descriptions]).mean(0)
    return PatchDescription(logits, descriptions[0].low, descriptions[0].high)
