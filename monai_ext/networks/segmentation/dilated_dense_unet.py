"""The dilated dense UNet of Sengupta (2019), sections 11-13, which is also the encoder-decoder of sections 6-7."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from monai.networks.layers import Conv, Pool
from torch import nn
from torch.nn import functional

from monai_ext.networks.blocks import BottleneckDenseBlock, ConvUnit, DilatedPyramid, crop_to_size
from monai_ext.networks.timm_encoder import TimmEncoder

__all__ = ["DilatedDenseUNet"]


class DilatedDenseUNet(nn.Module):
    """A UNet with dense blocks in its encoder and parallel dilated convolutions at its coarsest level.

    Maps (B, in_channels, *size) to logits (B, out_channels, *size), for any size. A dense level outputs ``channels +
    dense_layers * growth_rate`` feature maps (Eq. 10). A transition layer (1x1 convolution, average pooling)
    downsamples to the next level, and transposed convolutions upsample in the decoder.

    The defaults depart from the paper for speed: there are four narrow levels, the first one has a reduced resolution,
    bottlenecks are half as wide, transitions pool before they convolve, norms follow their convolutions, and a decoder
    level has one convolution.

    The presets ``paper``, ``dense_unet``, ``unet`` and ``plain`` depart from the paper in these ways:

    - Its text does not give the depth of the blocks or the salient model's growth rate. A dense block has four layers,
      a plain one two, and that growth rate is 16. Each dilated convolution has a quarter of the level's width.
    - The output is a softmax over the classes, which equals its sigmoid for two. The head starts with a low foreground
      prior, and the dilated convolutions start with their outer taps at zero.
    - It names no optimizer, schedule or batch size. The presets use AdamW with a warmup and a linear decay on batches
      of four, and keep the weights that validate best.
    - It describes no preprocessing or augmentation for lesions. The presets use the bundle's normalization, sampling
      and warped patches, and compute the Dice loss over a whole batch.
    - Its active contour takes two learned parameter maps and is not specified further. Ours follows the network, is
      not trained, and is used by ``paper`` only where it improves the validation score; see `ActiveContourLayer`.
    - A run starts from random weights. Its pretraining is a previous run, given as ``init``.

    Args:
        spatial_dims: 2 or 3.
        in_channels: number of image channels.
        out_channels: number of classes, including the background.
        channels: width of each level, finest first.
        dense_layers: layers of each level's dense block. A level with 0 has plain convolutions instead.
        growth_rate: number of feature maps that each dense layer adds.
        bottleneck_factor: width of the 1x1 bottlenecks, as a multiple of `growth_rate`.
        dilations: dilation rates of the convolutions at the coarsest level; empty for none.
        convs_per_level: number of convolutions in each decoder level and each plain encoder level.
        stem_stride: 1, 2 or 4. The logits are computed at this stride and interpolated.
        subpixel: predict the logits of every pixel from the first level instead of interpolating, for small lesions.
        norm_first: the paper's order in dense and transition layers: norm, convolution, ReLU, pooling.
        separable: depthwise separable convolutions after the first, as in the paper's salient-object networks.
        backbone: a timm model that replaces the dense encoder, in 2D. It determines the stem's stride, and its last
            stages are projected to `channels`. Its weights are random until `load_pretrained` is called.
        learned_upsampling: upsample by transposed convolutions. If False, interpolate, as the paper's two baselines
            for lesions do (section 13.1), after a 1x1 convolution.

    Example:
        >>> DilatedDenseUNet(2, 3, 2).eval()(torch.zeros(1, 3, 50, 37)).shape
        torch.Size([1, 2, 50, 37])
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        channels: Sequence[int] = (32, 48, 64, 96),
        dense_layers: Sequence[int] = (2, 3, 4, 4),
        growth_rate: int = 16,
        bottleneck_factor: int = 2,
        dilations: Sequence[int] = (2, 4, 8, 16),
        convs_per_level: int = 1,
        stem_stride: int = 2,
        subpixel: bool = False,
        norm_first: bool = False,
        separable: bool = False,
        backbone: str | None = None,
        learned_upsampling: bool = True,
    ) -> None:
        super().__init__()
        if spatial_dims not in (2, 3):
            raise ValueError(f"spatial_dims must be 2 or 3, got {spatial_dims}")
        if len(channels) != len(dense_layers) or len(channels) < 2:
            raise ValueError(
                f"channels and dense_layers need one entry per level, for at least two levels, "
                f"got {list(channels)} and {list(dense_layers)}"
            )
        if stem_stride not in (1, 2, 4):
            raise ValueError(f"stem_stride must be 1, 2 or 4, got {stem_stride}")
        if backbone and spatial_dims != 2:
            raise ValueError(f"backbone requires spatial_dims=2, got {spatial_dims}")
        build_unit = partial(ConvUnit, spatial_dims, separable=separable)

        def build_convs(width_in: int, width: int, count: int) -> list[nn.Module]:
            return [build_unit(width if index else width_in, width) for index in range(count)]

        def build_level(width_in: int | None, width: int, layers: int) -> nn.Module:
            if width_in is None:
                input_layers = [ConvUnit(spatial_dims, in_channels, width, stem_stride + 2, stem_stride)]
            elif layers:
                projection = ConvUnit(spatial_dims, width_in, width, kernel_size=1, norm_first=norm_first)
                pool = Pool["avg", spatial_dims](2)
                input_layers = [projection, pool] if norm_first else [pool, projection]
            else:
                input_layers = [Pool["max", spatial_dims](2), build_unit(width_in, width)]
            if not layers:
                return nn.Sequential(*input_layers, *build_convs(width, width, convs_per_level - 1))
            sizes = (width, layers, growth_rate, bottleneck_factor * growth_rate)
            dense_block = BottleneckDenseBlock(spatial_dims, *sizes, norm_first, separable=separable)
            return nn.Sequential(*input_layers, dense_block)

        self.encoder: TimmEncoder | _EncoderLevels
        if backbone:
            self.encoder = TimmEncoder(backbone, in_channels, channels)
            widths, stride = list(channels), self.encoder.stride
        else:
            widths = [width + layers * growth_rate for width, layers in zip(channels, dense_layers, strict=True)]
            self.encoder = _EncoderLevels(map(build_level, [None, *widths], channels, dense_layers))
            stride = stem_stride
        self.size_step = stride * 2 ** (len(channels) - 1)
        self.interpolation = "bilinear" if spatial_dims == 2 else "trilinear"

        self.bottom: nn.Module = nn.Identity()
        coarse_width = widths[-1]
        if dilations:
            self.bottom = DilatedPyramid(spatial_dims, coarse_width, channels[-1], dilations, separable=separable)
            coarse_width = channels[-1]
        self.decoder = nn.ModuleList()
        for width, skip_width in zip(channels[-2::-1], widths[-2::-1], strict=True):
            up: nn.Module
            if learned_upsampling:
                up = Conv["convtrans", spatial_dims](coarse_width, width, kernel_size=2, stride=2)
            else:
                projection = Conv["conv", spatial_dims](coarse_width, width, kernel_size=1)
                up = nn.Sequential(projection, nn.Upsample(scale_factor=2.0, mode=self.interpolation))
            convs = nn.Sequential(*build_convs(width + skip_width, width, convs_per_level))
            self.decoder.append(_DecoderLevel(up, convs))
            coarse_width = width
        head_stride = stride if subpixel else 1
        head_type = Conv["convtrans" if subpixel else "conv", spatial_dims]
        self.head = head_type(coarse_width, out_channels, head_stride, head_stride)
        self.upsampling = stride // head_stride
        with torch.no_grad():  # a low foreground prior saves about 100 training steps
            self.head.bias[1:] -= 3
        if spatial_dims == 2:  # convolutions use the memory format of their weights, and this one is faster on a CPU
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def load_pretrained(self) -> None:
        """Load the ImageNet weights of the backbone, if there is one."""
        if isinstance(self.encoder, TimmEncoder):
            self.encoder.load_pretrained()

    def parameter_groups(self, backbone_lr: float) -> list[dict[str, Any]]:
        """Return optimizer parameter groups in which the pretrained backbone has the learning rate `backbone_lr`."""
        if not isinstance(self.encoder, TimmEncoder):
            return [{"params": list(self.parameters())}]
        untrained = [value for name, value in self.named_parameters() if not name.startswith("encoder.backbone.")]
        return [{"params": untrained}, {"params": list(self.encoder.backbone.parameters()), "lr": backbone_lr}]

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        size = image.shape[2:]
        padding: list[int] = []
        for length in size:
            padding = [0, -length % self.size_step] + padding  # noqa: RUF005 (TorchScript cannot unpack lists)
        skips = self.encoder(functional.pad(image, padding, mode="replicate"))
        features = self.bottom(skips.pop())
        for level in self.decoder:
            features = level(features, skips.pop())
        logits = self.head(features).float().contiguous()
        if self.upsampling > 1:
            logits = functional.interpolate(logits, scale_factor=float(self.upsampling), mode=self.interpolation)
        return crop_to_size(logits, list(size))


class _EncoderLevels(nn.ModuleList):
    def forward(self, features: torch.Tensor) -> list[torch.Tensor]:
        maps: list[torch.Tensor] = []
        for level in self:
            features = level(features)
            maps.append(features)
        return maps


class _DecoderLevel(nn.Module):
    def __init__(self, up: nn.Module, convs: nn.Module) -> None:
        super().__init__()
        self.up = up
        self.convs = convs

    def forward(self, coarse: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.convs(torch.cat([self.up(coarse), skip], dim=1))
