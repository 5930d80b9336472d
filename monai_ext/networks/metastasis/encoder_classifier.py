"""A patch classifier on any pretrained encoder."""

from typing import Any, Self

import torch
from torch import nn

from monai_ext.networks.encoders.patch_encoder import PatchEncoder
from monai_ext.networks.encoders.spec import EncoderSource
from monai_ext.networks.metastasis.base import PatchClassifier, PatchDescription

__all__ = ["EncoderPatchNet"]


class EncoderPatchNet(PatchClassifier):
    """A linear classifier on the standardized features of a `PatchEncoder`, which are also both descriptors.

    Args:
        encoder: see `resolve_encoder`.
        frozen: keep the encoder's weights and normalization statistics fixed.
        patch_size: the patch size in pixels, for an encoder without a scale of its own. Otherwise it is the encoder's
            input size. The heatmap stride is a third of it.
        num_classes: the number of classes.
    """

    def __init__(self, encoder: EncoderSource, frozen: bool = True, patch_size: int = 96, num_classes: int = 2) -> None:
        network = PatchEncoder(encoder)
        patch_size = network.spec.input_size if network.spec.mpp else patch_size
        super().__init__(patch_size, max(patch_size // 3, 1))
        self.encoder, self.frozen = network.requires_grad_(False).eval() if frozen else network, frozen
        self.norm = nn.BatchNorm1d(network.feature_count, affine=False)
        self.classify = nn.Linear(network.feature_count, num_classes)
        nn.init.zeros_(self.classify.weight)  # random weights would distort the encoder in the first steps

    def load_pretrained(self) -> None:
        """Load the encoder's pretrained weights."""
        self.encoder.load_pretrained()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self.frozen)
        return self

    def group_parameters(self, encoder_learning_rate: float) -> list[dict[str, Any]]:
        """Return an optimizer's parameter groups. The classifier's has the optimizer's learning rate."""
        trainable = [parameter for parameter in self.encoder.parameters() if parameter.requires_grad]
        encoder_groups = [{"params": trainable, "lr": encoder_learning_rate}] if trainable else []
        return [{"params": list(self.classify.parameters())}, *encoder_groups]

    def describe(self, patches: torch.Tensor) -> PatchDescription:
        features = self.norm(self.encoder(patches))
        return PatchDescription(self.classify(features), features, features)
