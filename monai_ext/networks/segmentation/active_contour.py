"""The active contour layer (ACL) of Sengupta (2019)."""

import torch
from torch import nn

from monai_ext.ops import active_contour

__all__ = ["ActiveContourLayer"]


class ActiveContourLayer(nn.Module):
    """Refine class probabilities (B, K, H, W) along the edges of an image (B, C, H, W).

    With K = 1 the input is the lesion probability. Otherwise channel 0 is the background: the contour of the union of
    the other classes evolves, and they keep their proportions. `monai_ext.ops.active_contour` documents the equation
    and the arguments. Unlike in the paper, residuals are divided by the local variance, and the contour stays within a
    band around its initial position.

    Example:
        >>> ActiveContourLayer()(torch.zeros(1, 1, 32, 32), torch.rand(1, 3, 32, 32)).max()
        tensor(0.)
    """

    def __init__(
        self,
        iterations: int = 30,
        window: int = 15,
        smoothness: float = 1.0,
        band: int = 10,
        differentiable: bool = False,
    ) -> None:
        super().__init__()
        self.iterations, self.window, self.smoothness, self.band = iterations, window, smoothness, band
        self.differentiable = differentiable

    def forward(self, probabilities: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
        if probabilities.ndim != 4:
            raise ValueError(f"expected probabilities shaped (B, K, H, W), got {tuple(probabilities.shape)}")
        if not (probabilities.min() >= -1e-4 and probabilities.max() <= 1 + 1e-4):
            raise ValueError("expected probabilities from 0 to 1; apply a sigmoid or softmax to logits first")
        foreground_classes = probabilities[:, 1:] if probabilities.shape[1] > 1 else probabilities
        foreground = foreground_classes.sum(1, keepdim=True)
        refined = active_contour(
            foreground, image, self.iterations, self.window, self.smoothness, self.band, self.differentiable
        )
        if probabilities.shape[1] == 1:
            return refined
        foreground_classes = foreground_classes + 1e-12
        return torch.cat([1 - refined, refined * foreground_classes / foreground_classes.sum(1, keepdim=True)], dim=1)
