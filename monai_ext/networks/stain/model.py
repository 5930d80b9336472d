"""The base class of the networks of the learned stain normalizers."""

from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import nn

from monai_ext.networks.stain.classifier import TissueClassifier
from monai_ext.ops.stain.pixels import compute_optical_density, find_tissue_pixels

__all__ = ["StainModel"]

MIN_STD = 0.03  # a lower contrast is noise, which must not be amplified into classes
# Red optical density divided by the channel mean: about 0.4 in pure eosin and 1.1 in pure hematoxylin.
EOSIN_HUE, NUCLEAR_HUE = 0.55, 0.7


class StainModel(nn.Module):
    """A `TissueClassifier` on one gray channel, and the color statistics of a template image.

    Calling it maps the centered gray channel, (B, 1, H, W), to class probabilities, (B, K, H, W).

    Args:
        classifier: the network that predicts the class probabilities.
        tissue_only: use stained pixels only, and divide the centered gray channel by their standard deviation. The
            classes are then invariant to the background fraction of a tile and to the staining intensity.
        shapes: the name and shape of each statistic that describes an image's colors, without the class axis.

    Attributes:
        detail: the fraction of the input's fine luminance detail that a normalizer restores after its color map.
    """

    detail = 0.0

    def __init__(self, classifier: TissueClassifier, tissue_only: bool, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.classifier, self.tissue_only = classifier, tissue_only
        self.shapes = {name: (classifier.classes, *shape) for name, shape in shapes.items()}
        for name, shape in self.shapes.items():
            self.register_buffer(f"template_{name}", torch.zeros(shape))

    def forward(self, gray: torch.Tensor) -> torch.Tensor:
        return self.classifier(gray)

    @abstractmethod
    def grey(self, rgb: torch.Tensor) -> torch.Tensor:
        """Return the (B, 1, H, W) classifier input channel, which is high where (B, 3, H, W) `rgb` is dark."""

    @abstractmethod
    def describe(self, rgb: torch.Tensor, classes: torch.Tensor, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        """Compute the statistics in `shapes` for each image, from its class probabilities and `pixel_weights`."""

    def template(self) -> dict[str, torch.Tensor]:
        """Return the buffers with the statistics of the default reference, which are saved with the weights."""
        return {name: self.get_buffer(f"template_{name}") for name in self.shapes}

    def pixel_weights(self, rgb: torch.Tensor) -> torch.Tensor:
        """Return (B, 1, H, W) weights: 1 for the pixels that the statistics include, otherwise 0."""
        mask = find_tissue_pixels(rgb) if self.tissue_only else torch.ones_like(rgb[:, 0])
        return mask[:, None].float()

    def level(self, rgb: torch.Tensor) -> torch.Tensor:
        """Return the (B, 2) offset and divisor that standardize the gray channel of each image."""
        gray, weights = self.grey(rgb).flatten(1), self.pixel_weights(rgb).flatten(1)
        weights = weights / weights.sum(1, keepdim=True).clamp_min(1)
        mean = (gray * weights).sum(1)
        std = ((gray - mean[:, None]).square() * weights).sum(1).sqrt().clamp_min(MIN_STD)
        return torch.stack([mean, std if self.tissue_only else torch.ones_like(std)], 1)

    def centred(self, rgb: torch.Tensor, level: torch.Tensor | None = None) -> torch.Tensor:
        """Return the network input for (B, 3, H, W) `rgb`, standardized by `level`, by default that of each image."""
        mean, std = (self.level(rgb) if level is None else level)[:, :, None, None, None].unbind(1)
        return (self.grey(rgb) - mean) / std

    def without_pink_nuclei(self, rgb: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        """Reassign the probability of pink pixels from the darker half of ordered `classes` to the lighter half.

        From the gray channel alone, the darkest fibers of a tile without nuclei would be classified as nuclei.
        """
        if not self.classifier.ordered:
            return classes
        density = compute_optical_density(rgb)
        hue = density[:, :1] / density.mean(1, keepdim=True).clamp_min(1e-3)
        dark, light = classes.tensor_split([self.classifier.classes // 2], 1)
        moved = dark * ((NUCLEAR_HUE - hue) / (NUCLEAR_HUE - EOSIN_HUE)).clamp(0, 1)
        return torch.cat([dark - moved, light + moved.sum(1, keepdim=True) / light.shape[1]], 1)


def fit_class_colors(colors: torch.Tensor, classes: torch.Tensor, prior: torch.Tensor) -> torch.Tensor:
    """Return the (B, K, 3) colors whose mixture by (B, K, H, W) `classes` best fits (B, 3, H, W) `colors`.

    This is ridge regression towards the (K, 3) `prior`, which a class with few pixels keeps.
    """
    colors, classes = colors.flatten(2), classes.flatten(2)
    ridge = 1e-3 * classes.sum((1, 2))[:, None, None] + 1
    gram = classes @ classes.mT + ridge * torch.eye(len(prior), device=classes.device)
    return torch.linalg.solve(gram, classes @ colors.mT + ridge * prior)
