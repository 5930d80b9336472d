"""The evidence lower bound of the stain VAE."""

import torch

from monai_ext.networks.stain.vae import StainVAE
from monai_ext.ops.stain.pixels import convert_to_unit_range

__all__ = ["StainVAELoss"]

NOISE_STD = 0.05  # of the decoder's Gaussian likelihood, in RGB values from 0 to 1


class StainVAELoss:
    """The negative evidence lower bound per pixel, up to a constant, estimated from one latent sample per image.

    Args:
        network: the model whose output is passed to the loss.
        kl_weight: weight of an image's KL divergence from the standard normal prior. It is the reciprocal of the number
            of independent pixels in a patch, which is far below its area because adjacent pixels are correlated.
    """

    def __init__(self, network: StainVAE, kl_weight: float = 0.002) -> None:
        self.network, self.kl_weight = network, kl_weight

    def __call__(self, classes: torch.Tensor, rgb: torch.Tensor) -> torch.Tensor:
        """Compute the loss of (B, K, H, W) `classes` for (B, 3, H, W) `rgb`, uint8 or in [0, 1]."""
        with torch.autocast(rgb.device.type, enabled=False):  # sums over all pixels need full precision
            classes, weights = classes.float(), self.network.pixel_weights(rgb)
            mean, log_variance = self.network.encode_colors(rgb, classes * weights)
            latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
            error = (self.network.decode_image(latent, classes) - convert_to_unit_range(rgb)) / NOISE_STD
            reconstruction = (error.square() * weights).sum() / weights.sum().clamp_min(1)
            divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum((1, 2)).mean()
            return (reconstruction + self.kl_weight * divergence) / 2
