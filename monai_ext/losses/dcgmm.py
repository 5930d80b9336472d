"""The unsupervised clustering loss of the DCGMM."""

import torch

from monai_ext.networks.stain.dcgmm import DCGMM
from monai_ext.ops.gaussians import fit_mixture, mixture_log_likelihood
from monai_ext.ops.stain.hsd import rgb_to_hsd

__all__ = ["DCGMMLoss"]

RIDGE = 1e-4  # without it, the loss of a class with zero color variance diverges


class DCGMMLoss:
    """The per-pixel negative log-likelihood of the HSD mixture that the responsibilities define (Algorithm 1).

    Mixture weights, means and covariances are computed per image, and the gradient flows through all three.

    Args:
        network: the model whose `pixel_weights` select the pixels.
        entropy_weight: weight of the subtracted entropy of the responsibilities. With 0, as in the thesis, they
            saturate, and the per-class color maps produce visible contours at class boundaries.
    """

    def __init__(self, network: DCGMM, entropy_weight: float = 0.1) -> None:
        self.network, self.entropy_weight = network, entropy_weight

    def __call__(self, responsibilities: torch.Tensor, rgb: torch.Tensor) -> torch.Tensor:
        """Compute the loss of (B, K, H, W) `responsibilities` for (B, 3, H, W) `rgb`, uint8 or in [0, 1]."""
        with torch.autocast(rgb.device.type, enabled=False):  # covariances need full precision
            classes, points = responsibilities.flatten(2).float(), rgb_to_hsd(rgb).flatten(2)
            weights = self.network.pixel_weights(rgb).flatten(2)
            likelihood = mixture_log_likelihood(points, fit_mixture(points, classes * weights, RIDGE))
            entropy = -(classes * classes.clamp_min(1e-8).log()).sum(1)
            return -((likelihood + self.entropy_weight * entropy) * weights[:, 0]).sum() / weights.sum().clamp_min(1)
