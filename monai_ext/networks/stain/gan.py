"""The InfoGAN that colorizes the lightness channel of an image."""

from collections.abc import Sequence

import torch
from torch import nn

from monai_ext.networks.stain.classifier import TissueClassifier
from monai_ext.networks.stain.critics import DYE_COUNT, ColorDiscriminator, ConvAuxiliary, LeastSquaresAuxiliary
from monai_ext.networks.stain.model import StainModel
from monai_ext.ops.stain.cielab import lab_to_rgb, rgb_to_lab

__all__ = ["StainGAN"]

LAB_UNIT = 50.0  # the networks use CIELAB divided by this value, with white at 0
INITIAL_DYES = ((10, 35, -50), (55, 60, -10), (100, 0, 0), (40, 0, 25))  # CIELAB: blue, pink, white, brown


class StainGAN(StainModel):
    """The generator, discriminator and auxiliary network of the thesis's section 3.2.2 and Table 3.1.

    The generator predicts K class probabilities ``p`` from the lightness, and colorizes them as ``p @ Wc @ Wm``. Each
    row of the (K, 4) color system ``Wc`` mixes the four learned CIELAB colors in ``Wm``, the attribute `dyes`. The
    auxiliary network estimates ``Wc`` from an image. Calling the module maps centered lightness, (B, 1, H, W), to
    ``p``. `StainGANLoss` trains all three networks, and `GANNormalize` applies them.

    The ``paper`` preset departs from the thesis, or completes it, as follows:

    - The table's ``c6`` has 256 outputs but the next layer has 128 inputs; the preset uses 128. Its up-pooling is
      nearest-neighbor upsampling, and there is no ReLU before the softmax, where it would block the gradient.
    - The networks accept any image size. Pooling halves 75 pixels to 38, not 32, and Q's last pooling is adaptive.
    - The lightness is centered on the image's mean, so normalization needs that statistic of the source.
    - Q predicts an offset from a learned color system, and ``Wm`` starts from blue, pink, white and brown.
    - The thesis gives neither the range of the Dirichlet parameters (see `draw_colour_systems`), nor the form of Q's
      loss (a squared error here), nor the weight of the reconstruction (100 here).
    - The generator has the non-saturating adversarial loss, and one optimizer updates all three networks at once.
    - The learning rate peaks at 1e-4, with a warmup and a linear decay, instead of being fixed. Adam's first beta of
      0.5, the 1,500 steps on batches of 2, and random rotations and reflections are not from the thesis.
    - `GANNormalize` averages Q over windows of about 299 pixels of the reference, and fades the colorization out
      towards the background, which the thesis recolors too.

    Args:
        classifier: by default, ``TissueClassifier(classes=3)``. At most four classes, one for each dye.
        tissue_only: see `StainModel`.
        critic: channel counts of the discriminator's convolutions, per stage.
        conv_auxiliary: estimate the color system with convolutions of the same channel counts, as in the thesis,
            instead of by least squares.
        keep_residual: preserve the color residual that the classes do not explain, such as the red of blood cells,
            during normalization. The thesis generates the image from its lightness only.
    """

    def __init__(
        self,
        classifier: TissueClassifier | None = None,
        tissue_only: bool = True,
        critic: Sequence[Sequence[int]] = ((8,), (16,), (16,)),
        conv_auxiliary: bool = False,
        keep_residual: bool = True,
    ) -> None:
        super().__init__(classifier or TissueClassifier(classes=3), tissue_only, {"colour_system": (DYE_COUNT,)})
        classes = self.classifier.classes
        if classes > DYE_COUNT:
            raise ValueError(f"expected a classifier with at most {DYE_COUNT} classes, got {classes}")
        self.conv_auxiliary, self.keep_residual = conv_auxiliary, keep_residual
        self.dyes = nn.Parameter((torch.tensor(INITIAL_DYES) - torch.tensor([100, 0, 0])) / LAB_UNIT)
        self.discriminator = ColorDiscriminator(classes, critic)
        self.auxiliary = ConvAuxiliary(classes, critic) if conv_auxiliary else LeastSquaresAuxiliary(classes)

    def grey(self, rgb: torch.Tensor) -> torch.Tensor:
        return -self.to_space(rgb)[:, :1]

    def describe(self, rgb: torch.Tensor, classes: torch.Tensor, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"colour_system": self.read_colour_system(self.to_space(rgb) * weights, classes * weights)}

    def read_colour_system(self, colours: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        """Estimate the (B, K, 4) color systems. Pixels that are 0 in both `colours` and `classes` are ignored."""
        return self.auxiliary(colours, classes, self.dyes)

    def draw_colour_systems(self, count: int) -> torch.Tensor:
        """Sample (count, K, 4) color systems, each row from a Dirichlet distribution with random parameters.

        Parameter k of row k is the largest, so that each class has the same dominant dye in every sample.
        """
        device, classes = self.dyes.device, self.classifier.classes
        base_concentration = 1 + 7 * torch.eye(classes, DYE_COUNT, device=device)
        concentration = base_concentration * (1 + torch.rand(count, classes, DYE_COUNT, device=device))
        return torch.distributions.Dirichlet(concentration).sample()

    def paint(self, classes: torch.Tensor, colour_system: torch.Tensor) -> torch.Tensor:
        """Generate the (B, 3, H, W) colors of (B, K, H, W) `classes` under the (B, K, 4) `colour_system`."""
        return ((colour_system @ self.dyes).mT @ classes.flatten(2)).unflatten(2, classes.shape[2:])

    def to_space(self, rgb: torch.Tensor) -> torch.Tensor:
        """Convert RGB images to the scaled CIELAB space of the networks."""
        lab = rgb_to_lab(rgb)
        lab[:, 0] -= 100
        return lab / LAB_UNIT

    def from_space(self, colours: torch.Tensor) -> torch.Tensor:
        """Convert `colours` from the space of `to_space` to RGB."""
        lab = colours * LAB_UNIT
        lab[:, 0] += 100
        return lab_to_rgb(lab)
