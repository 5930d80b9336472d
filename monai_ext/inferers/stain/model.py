"""A MONAI inferer for the learned stain normalizers."""

import torch
from monai.inferers import Inferer

from monai_ext.networks import StainGAN, StainModel, StainVAE
from monai_ext.transforms import DCGMMNormalize, GANNormalize, LearnedNormalizer, VAENormalize
from monai_ext.transforms.stain.base import Reference

__all__ = ["StainInferer"]


class StainInferer(Inferer):
    """Normalize (B, 3, H, W) images with a `DCGMM`, a `StainGAN` or a `StainVAE`.

    Args:
        reference: see `LearnedNormalizer`.
    """

    def __init__(self, reference: Reference | None = None) -> None:
        self.reference = reference
        self._normalizer: LearnedNormalizer | None = None

    def __call__(self, inputs: torch.Tensor, network: StainModel) -> torch.Tensor:  # type: ignore[override]
        return torch.as_tensor(self.normalizer(network)(inputs))

    def normalizer(self, network: StainModel) -> LearnedNormalizer:
        """Return the transform for the current weights of `network`. The reference is refitted only if they changed."""
        if self._normalizer is None or not _have_equal_weights(self._normalizer.network, network):
            self._normalizer = _create_normalizer(self.reference, network)
        return self._normalizer


def _create_normalizer(reference: Reference | None, network: StainModel) -> LearnedNormalizer:
    if isinstance(network, StainVAE):
        return VAENormalize(reference, network)
    return (GANNormalize if isinstance(network, StainGAN) else DCGMMNormalize)(reference, network)


def _have_equal_weights(first: StainModel, second: StainModel) -> bool:
    first_state, second_state = first.state_dict(), second.state_dict()
    return first_state.keys() == second_state.keys() and all(
        first_state[name].cpu().equal(second_state[name].cpu()) for name in first_state
    )
