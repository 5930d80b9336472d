"""An ImageNet network from timm as the encoder of a segmentation network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from monai_ext.data import InputError
from monai_ext.networks.blocks import ConvUnit


class TimmEncoder(nn.Module):
    """Map (B, in_channels, H, W) to a list of feature maps, finest first, each half the size of the previous one.

    The constructor downloads nothing, so a trained run loads offline. `load_pretrained` fetches the ImageNet weights.

    Args:
        name: the name of a timm model, such as ``resnet18.a1_in1k``.
        in_channels: number of image channels.
        channels: the widths to which the model's last stages are projected.

    Attributes:
        stride: the stride of the finest feature map.
    """

    def __init__(self, name: str, in_channels: int, channels: Sequence[int]) -> None:
        import timm

        super().__init__()
        if not timm.is_model(name):
            raise InputError(f"backbone must name a timm model, such as resnet18.a1_in1k, got {name!r}")
        self.name = name
        self.options: dict[str, Any] = {
            "in_chans": in_channels,
            "features_only": True,
            "out_indices": tuple(range(-len(channels), 0)),
        }
        self.backbone = timm.create_model(name, **self.options)
        stages: Any = self.backbone.feature_info
        self.stride, strides = stages.reduction()[0], stages.reduction()
        if strides != [self.stride * 2**level for level in range(len(channels))]:
            raise InputError(f"backbone {name}: each stage must double the previous stride, got {strides}")
        self.squeezes = nn.ModuleList(
            ConvUnit(2, width_in, width, kernel_size=1)
            for width_in, width in zip(stages.channels(), channels, strict=True)
        )

    def load_pretrained(self) -> None:
        """Load the backbone's ImageNet weights."""
        self.backbone.load_state_dict(fetch_pretrained_model(self.name, **self.options).state_dict())

    def forward(self, image: torch.Tensor) -> list[torch.Tensor]:
        maps = self.backbone(image)
        for index, projection in enumerate(self.squeezes):
            maps[index] = projection(maps[index])
        return maps


def fetch_pretrained_model(name: str, **options: Any) -> nn.Module:
    """Create the timm model `name` with pretrained weights, from the local cache or the Hugging Face Hub."""
    import timm

    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:
        raise InputError(
            f"backbone {name}: cannot download the ImageNet weights ({type(error).__name__}). "
            "Connect to the internet, initialize from a run with --init, or train with --set pretrained=false"
        ) from error
