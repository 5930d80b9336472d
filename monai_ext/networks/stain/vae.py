"""The variational autoencoder of an image's stain colors."""

import torch
from torch import nn

from monai_ext.networks.stain.classifier import TissueClassifier
from monai_ext.networks.stain.model import StainModel, fit_class_colors
from monai_ext.ops.stain.pixels import compute_optical_density, convert_to_unit_range

__all__ = ["StainVAE"]

DARK_COLOR, LIGHT_COLOR = (0.35, 0.2, 0.5), (0.85, 0.7, 0.85)  # typical nuclei and light stroma, in RGB
COLOR_UNIT = 0.1  # the encoder's input and the decoder's output are RGB offsets in this unit
INITIAL_LOG_VARIANCE = -4.0


class StainVAE(StainModel):
    """A conditional variational autoencoder: the latent code is an image's staining, and the condition its structure.

    Calling the module maps the centered red density, (B, 1, H, W), to class probabilities, (B, K, H, W). The encoder
    maps the classes' least-squares colors to a Gaussian posterior over 3 K latent variables. The decoder maps a
    latent code to K colors, and mixes them by the class probabilities. Both are linear, so they extrapolate along the
    color variation of the training set. `StainVAELoss` trains all three parts, and `VAENormalize` applies them.

    The thesis only scores a VAE (Table 3.4). It is that of Zanjani et al. (2018), "Histopathology stain-color
    normalization using deep generative models", of which only the abstract was available: the model is unsupervised,
    generates color variants of its input, and accepts any reference without retraining. This network has those
    properties, but **its architecture, color space and loss are not confirmed by the paper**, so it has no ``paper``
    preset.

    Args:
        classifier: by default, ``TissueClassifier(classes=4)``.
        tissue_only: see `StainModel`.
    """

    typical_colors: torch.Tensor

    def __init__(self, classifier: TissueClassifier | None = None, tissue_only: bool = True) -> None:
        super().__init__(classifier or TissueClassifier(classes=4), tissue_only, {"latent": (3,)})
        lightness = torch.linspace(0, 1, self.classifier.classes)[:, None]
        typical_colors = torch.tensor(DARK_COLOR).lerp(torch.tensor(LIGHT_COLOR), lightness)
        self.register_buffer("typical_colors", typical_colors, persistent=False)
        size = typical_colors.numel()
        self.encoder, self.decoder = nn.Linear(size, 2 * size), nn.Linear(size, size)
        # Both start as the identity, which gives the least-squares reconstruction.
        encoder_bias = torch.tensor([0, INITIAL_LOG_VARIANCE]).repeat_interleave(size)
        self.encoder.load_state_dict({"weight": torch.eye(2 * size, size), "bias": encoder_bias})
        self.decoder.load_state_dict({"weight": torch.eye(size), "bias": torch.zeros(size)})

    def grey(self, rgb: torch.Tensor) -> torch.Tensor:
        return compute_optical_density(rgb[:, :1])

    def describe(self, rgb: torch.Tensor, classes: torch.Tensor, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"latent": self.encode_colors(rgb, classes * weights)[0]}

    def encode_colors(self, rgb: torch.Tensor, classes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the posterior's (B, K, 3) mean and log variance. Pixels whose `classes` are all 0 are ignored."""
        class_colors = fit_class_colors(convert_to_unit_range(rgb), classes, self.typical_colors)
        posterior = self.encoder((class_colors - self.typical_colors).flatten(1) / COLOR_UNIT)
        mean, log_variance = posterior.unflatten(1, (2, -1, 3)).unbind(1)
        return mean, log_variance

    def decode_image(self, latent: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        """Generate (B, 3, H, W) RGB images from (B, K, 3) `latent` codes and (B, K, H, W) `classes`."""
        return (self.decode_colors(latent).mT @ classes.flatten(2)).unflatten(2, classes.shape[2:])

    def decode_colors(self, latent: torch.Tensor) -> torch.Tensor:
        """Return the (B, K, 3) RGB colors of the classes for (B, K, 3) `latent` codes."""
        return self.typical_colors + COLOR_UNIT * self.decoder(latent.flatten(1)).view_as(latent)
