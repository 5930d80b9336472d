"""The deep convolutional Gaussian mixture model."""

import torch

from monai_ext.networks.stain.classifier import TissueClassifier
from monai_ext.networks.stain.model import StainModel
from monai_ext.ops.gaussians import fit_mixture
from monai_ext.ops.stain.hsd import hsd_to_rgb, rgb_to_hsd
from monai_ext.ops.stain.pixels import compute_optical_density, convert_to_unit_range

__all__ = ["DCGMM"]

RIDGE = 2e-5  # the variance of about one 8-bit level of noise


class DCGMM(StainModel):
    """A network that replaces a Gaussian mixture's E-step (thesis, section 3.2.4).

    It maps an image's centered optical density, (B, 1, H, W), to responsibilities, (B, K, H, W). `DCGMMLoss` trains
    it without labels, and `DCGMMNormalize` applies it.

    The thesis's model has three classes, one of them background, with the options
    ``tissue_only=False, space="hsd", density="mean"``. The default has four tissue classes, excludes the background,
    and matches the classes in RGB, which is faster and lowers the NMI variation.

    The ``paper`` preset departs from the thesis, or completes it, as follows:

    - The thesis lists no layers, so they are those of its author's published code: nine convolutions of 32 to 128
      channels without normalization. They have Kaiming initialization, and accept any image size.
    - The loss is averaged over pixels, not summed, and a ridge keeps the covariances invertible.
    - The learning rate peaks at 0.001, with a warmup and a linear decay, instead of being fixed. The thesis gives no
      batch size or step count; the preset takes 1,500 steps on single patches, randomly rotated and mirrored.
    - Algorithm 2 maps the eigenvectors of one Gaussian to the other's. Their signs are arbitrary, so it can invert
      colors. `DCGMMNormalize` uses the Monge-Kantorovich map, which yields the same mean and covariance.
    - It limits gains to 3, does not map a nearly absent class, fades the map out towards the background, and fits the
      mixture on a grid of at least 32,768 pixels.

    Args:
        classifier: by default, ``TissueClassifier(classes=4)``.
        tissue_only: see `StainModel`.
        space: color space in which the Gaussians are matched, ``"rgb"`` or ``"hsd"``. Training always uses HSD.
        density: the network input, ``"red"`` or the ``"mean"`` of the three channels. Eosin absorbs little red,
            so the red channel separates nuclei from equally dark stroma.
        detail: the fraction of the input's fine luminance detail that `DCGMMNormalize` restores after its color map.
            The bundle and the built-in weights use 1, which preserves structure; 0 gives more constant eosin.
    """

    def __init__(
        self,
        classifier: TissueClassifier | None = None,
        tissue_only: bool = True,
        space: str = "rgb",
        density: str = "red",
        detail: float = 0.0,
    ) -> None:
        if not 0 <= detail <= 1:
            raise ValueError(f"detail must be between 0 and 1, got {detail}")
        if space not in ("rgb", "hsd"):
            raise ValueError(f"space must be 'rgb' or 'hsd', got {space!r}")
        if density not in ("red", "mean"):
            raise ValueError(f"density must be 'red' or 'mean', got {density!r}")
        shapes = {"shares": (), "means": (3,), "covariances": (3, 3)}
        super().__init__(classifier or TissueClassifier(classes=4), tissue_only, shapes)
        self.space, self.density, self.detail = space, density, detail

    def grey(self, rgb: torch.Tensor) -> torch.Tensor:
        return compute_optical_density(rgb[:, :1] if self.density == "red" else rgb).mean(1, keepdim=True)

    def describe(self, rgb: torch.Tensor, classes: torch.Tensor, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        return fit_mixture(self.to_space(rgb).flatten(2), (classes * weights).flatten(2), RIDGE)._asdict()

    def to_space(self, rgb: torch.Tensor) -> torch.Tensor:
        """Convert RGB images to the color space in which the Gaussians are matched."""
        return rgb_to_hsd(rgb) if self.space == "hsd" else convert_to_unit_range(rgb)

    def from_space(self, colours: torch.Tensor) -> torch.Tensor:
        """Convert `colours` from the space of `to_space` to RGB."""
        return hsd_to_rgb(colours) if self.space == "hsd" else colours
