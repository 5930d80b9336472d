"""The thesis's patch classifier."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from monai_ext.networks.metastasis.base import HIGH_CHANNELS, PatchClassifier, PatchDescription
from monai_ext.networks.timm_encoder import fetch_pretrained_model

__all__ = ["InceptionPatchNet"]

TIMM_NAME = "inception_v3.tv_in1k"


class InceptionPatchNet(PatchClassifier):
    """Inception-v3 on 299 px patches, as in section 3.3.2 of the thesis.

    f_h is a 32-d layer before the logits. f_l comes from the 17 x 17 x 768 map by a 5 x 5 max-pooling with stride 3
    and the convolutions of Inception's auxiliary classifier. That classifier's loss trains them, so in training
    mode the output is (B, classes, 2), with its logits last; `PatchLoss` takes both.

    Zero padding makes a patch's features depend on the patch boundary, so a slide is evaluated patch by patch.

    The preset ``paper`` departs from the thesis in these ways:

    - The thesis does not say how f_l is trained. The auxiliary classifier above is ours, and has no ImageNet weights.
    - It names no optimizer, and changes the learning rate by watching the validation loss. The preset uses AdamW with
      a warmup and a linear decay for 10,000 steps, and samples the classes equally.
    - It does not specify its false-positive bootstrapping. The preset scans the training slides twice, and draws 10%
      of its samples from the false positives.
    - Tissue is found by the bundle's detector, not by an Otsu threshold in a sliding window.
    - A patch has the label of its center. Section 3.4 uses a tumor fraction above 20%, which is ``label_rule=share``.
    - The probabilities are calibrated with a temperature, and a slide of unfamiliar tissue is not staged.
    - The grid search of the CRF may disable it. The thesis does not specify the morphology and clustering that form
      its lesions; here a lesion is a connected region above ``threshold`` whose score reaches ``min_score``.

    Args:
        stride: the distance between the patches of a heatmap.
        num_classes: the number of logits.
    """

    def __init__(self, stride: int = 64, num_classes: int = 2) -> None:
        import timm

        super().__init__(299, stride)
        backbone: Any = timm.create_model(TIMM_NAME, aux_logits=True)
        low_channels, last_channels = backbone.AuxLogits.fc.in_features, backbone.fc.in_features
        del backbone.fc, backbone.AuxLogits.fc  # ImageNet's classes
        self.backbone = backbone
        self.auxiliary = nn.Linear(low_channels, num_classes)
        self.embed = nn.Sequential(nn.Dropout(0.2), nn.Linear(last_channels, HIGH_CHANNELS), nn.ReLU())
        self.classify = nn.Linear(HIGH_CHANNELS, num_classes)

    def load_pretrained(self) -> None:
        """Download and load the backbone's ImageNet weights, which do not include the auxiliary classifier."""
        weights = fetch_pretrained_model(TIMM_NAME, num_classes=0).state_dict()
        self.backbone.load_state_dict(self.backbone.state_dict() | weights)

    def describe(self, patches: torch.Tensor) -> PatchDescription:
        backbone = self.backbone
        intermediate = backbone.forward_preaux((patches / 127.5 - 1).contiguous(memory_format=torch.channels_last))
        low = backbone.AuxLogits.conv1(backbone.AuxLogits.conv0(functional.max_pool2d(intermediate, 5, 3))).mean((2, 3))
        high = self.embed(backbone.forward_postaux(intermediate).mean((2, 3)))
        return PatchDescription(self.classify(high), low, high)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        logits, low, _ = self.describe(patches)
        return torch.stack([logits, self.auxiliary(low)], -1) if self.training else logits
