"""Adapt any image classifier to the `PatchClassifier` interface."""

import torch
from torch import nn

from monai_ext.networks.encoders.catalog import IMAGENET_MEAN, IMAGENET_STD
from monai_ext.networks.features import record_linear_input
from monai_ext.networks.metastasis.base import PatchClassifier, PatchDescription

__all__ = ["PatchClassifierAdapter", "adapt_patch_classifier"]


class PatchClassifierAdapter(PatchClassifier):
    """Standardizes patches as for ImageNet, and passes them to a network that returns (B, classes) logits.

    Both descriptors are the input of the network's last linear layer, or the logits if it has none.

    Args:
        network: a classifier from MONAI, timm or torchvision, for instance.
        patch_size: the patch size in pixels. The heatmap stride is a third of it.
    """

    def __init__(self, network: nn.Module, patch_size: int) -> None:
        super().__init__(patch_size, max(patch_size // 3, 1))
        self.network, self.training = network, network.training

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        channels = zip(patches.unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
        logits = self.network(torch.stack([(channel / 255 - mean) / std for channel, mean, std in channels], 1))
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise ValueError(f"the classifier must return (B, classes) logits, got {tuple(logits.shape)}")
        return logits

    def describe(self, patches: torch.Tensor) -> PatchDescription:
        with record_linear_input(self.network) as recorded:
            logits = self(patches)
        features = recorded[0].flatten(1) if recorded else logits
        return PatchDescription(logits, features, features)


def adapt_patch_classifier(network: nn.Module, patch_size: int = 96) -> PatchClassifier:
    """Return `network` if it is a `PatchClassifier`, and otherwise wrap it in a `PatchClassifierAdapter`."""
    return network if isinstance(network, PatchClassifier) else PatchClassifierAdapter(network, patch_size)
