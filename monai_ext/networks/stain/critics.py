"""The GAN's discriminator and auxiliary networks, whose input is an image and its tissue classes."""

from collections.abc import Sequence

import torch
from torch import nn

from monai_ext.networks.stain.model import fit_class_colors

DYE_COUNT = 4  # the columns of a color system


class ConvStages(nn.Sequential):
    """Stages of 3x3 convolutions with ReLU, with max-pooling between the stages."""

    def __init__(self, channels: int, stages: Sequence[Sequence[int]]) -> None:
        layers: list[nn.Module] = []
        for index, widths in enumerate(stages):
            layers += [nn.MaxPool2d(2, ceil_mode=True)] if index else []
            for width in widths:
                convolution = nn.Conv2d(channels, width, 3, padding=1)
                nn.init.kaiming_normal_(
                    convolution.weight
                )  # without normalization, the default makes activations vanish
                layers += [convolution, nn.ReLU(inplace=True)]
                channels = width
        super().__init__(*layers)


class ColorDiscriminator(nn.Sequential):
    """Map a (B, 3 + K, H, W) concatenation of colors and classes to the (B, 1) logit that the colors are real."""

    def __init__(self, classes: int, stages: Sequence[Sequence[int]]) -> None:
        pool = nn.AdaptiveAvgPool2d(1)
        super().__init__(ConvStages(3 + classes, stages), pool, nn.Flatten(), nn.Linear(stages[-1][-1], 1))


class ConvAuxiliary(nn.Module):
    """The network Q of the thesis. Adaptive pooling to 8x8 supports any image size.

    The prior assigns each class a separate dye, which would converge slowly at the learning rate of the thesis.
    """

    def __init__(self, classes: int, stages: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            ConvStages(3 + classes, stages),
            nn.AdaptiveMaxPool2d(8),
            nn.Flatten(),
            nn.Linear(64 * stages[-1][-1], 32),
            nn.ReLU(inplace=True),
            nn.Linear(32, classes * 8),
            nn.ReLU(inplace=True),
            nn.Unflatten(1, (classes, 8)),
            nn.Linear(8, DYE_COUNT),
        )
        self.layers[-1].load_state_dict({"weight": 0.05 * torch.randn(DYE_COUNT, 8), "bias": torch.zeros(DYE_COUNT)})
        self.prior = nn.Parameter(torch.eye(classes, DYE_COUNT))

    def forward(self, colors: torch.Tensor, classes: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return self.prior + self.layers(torch.cat([colors, classes], 1))


class LeastSquaresAuxiliary(nn.Module):
    """A closed-form Q: colors are linear in the color system, so ridge regression recovers it.

    Its only parameter is the prior for classes with few pixels, so it generalizes to labs outside the training set.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.prior = nn.Parameter(torch.eye(classes, DYE_COUNT))

    def forward(self, colors: torch.Tensor, classes: torch.Tensor, dyes: torch.Tensor) -> torch.Tensor:
        class_colors = fit_class_colors(colors, classes, self.prior @ dyes)
        # Four dyes and rows that sum to 1 make the color system the barycentric coordinates of those colors.
        corners, points = [nn.functional.pad(rows, [0, 1], value=1.0) for rows in [dyes, class_colors]]
        return points @ torch.linalg.inv(corners)
