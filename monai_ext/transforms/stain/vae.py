"""Stain normalization by a variational autoencoder."""

import numpy as np
import torch
from monai.config import KeysCollection

from monai_ext.networks.stain.vae import StainVAE
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.stain.base import Arrays, Reference
from monai_ext.transforms.stain.learned import ColorMap, LearnedNormalizer
from monai_ext.utils.files import StrPath

__all__ = ["VAENormalize", "VAENormalized"]


class VAENormalize(LearnedNormalizer):
    """Decode an image's tissue classes with the latent code that a `StainVAE` encodes from the reference.

    The residual of the image's own reconstruction is added back, which keeps fine detail and rare colors. The
    background is preserved. See `StainVAE` for what its paper confirms, and `LearnedNormalizer` for the arguments.

    Example:
        >>> from monai_ext.phantoms import histology_phantom
        >>> VAENormalize()(histology_phantom(64).image).shape
        (3, 64, 64)
    """

    method = "vae"
    model = StainVAE
    network: StainVAE

    def recolouring(self, source: Arrays, device: torch.device) -> ColorMap:
        latents = torch.tensor(np.stack([source["latent"], self.target["latent"]]), dtype=torch.float32, device=device)
        source_colors, target_colors = self.network.decode_colors(latents)
        shifts = (target_colors - source_colors).T

        def map_colors(pixels: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
            return torch.addmm(pixels[0].flatten(1), shifts, classes[0].flatten(1)).view(pixels.shape)

        return map_colors


class VAENormalized(DictionaryTransform):
    """Dictionary form of `VAENormalize`."""

    def __init__(
        self,
        keys: KeysCollection,
        reference: Reference | None = None,
        network: StainVAE | None = None,
        weights: StrPath | None = None,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, VAENormalize(reference, network, weights, max_value), allow_missing_keys)
