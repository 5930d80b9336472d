"""Stain normalization by a deep convolutional Gaussian mixture."""

from functools import partial

import torch
from monai.config import KeysCollection

from monai_ext.networks.stain.dcgmm import DCGMM
from monai_ext.ops.gaussians import monge_kantorovich
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.stain.base import Arrays, Reference
from monai_ext.transforms.stain.learned import ColorMap, LearnedNormalizer
from monai_ext.utils.files import StrPath

__all__ = ["DCGMMNormalize", "DCGMMNormalized"]

MAX_GAIN = 3.0
ABSENT_FRACTION, PRESENT_FRACTION = 0.005, 0.03


class DCGMMNormalize(LearnedNormalizer):
    """Match the colors of each tissue class to the reference's, with classes from a `DCGMM` (Algorithm 2).

    Unlike the thesis, it maps Gaussians by the symmetric Monge-Kantorovich matrix, which cannot reflect color axes.
    It limits the gain of each axis to 3, does not map a class that is nearly absent from either image, preserves the
    background, and restores the fine detail that the map flattens. See `LearnedNormalizer` for the arguments.

    Example:
        >>> from monai_ext.phantoms import histology_phantom
        >>> DCGMMNormalize()(histology_phantom(64).image).shape
        (3, 64, 64)
    """

    method = "dcgmm"
    model = staticmethod(partial(DCGMM, detail=1.0))
    network: DCGMM

    def recolouring(self, source: Arrays, device: torch.device) -> ColorMap:
        maps = _compute_class_maps(source, self.target).to(device, torch.float32)
        matrices, offsets = maps[:, :, :3].flatten(0, 1), maps[:, :, 3:].flatten(0, 1)

        def map_colors(pixels: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
            mapped = torch.addmm(offsets, matrices, self.network.to_space(pixels)[0].flatten(1))
            probabilities = classes[0, :, None]
            return self.network.from_space(mapped.view(-1, *pixels.shape[1:]).mul_(probabilities).sum(0, keepdim=True))

        return map_colors


class DCGMMNormalized(DictionaryTransform):
    """Dictionary form of `DCGMMNormalize`."""

    def __init__(
        self,
        keys: KeysCollection,
        reference: Reference | None = None,
        network: DCGMM | None = None,
        weights: StrPath | None = None,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, DCGMMNormalize(reference, network, weights, max_value), allow_missing_keys)


def _compute_class_maps(source: Arrays, target: Arrays) -> torch.Tensor:
    """Return the (K, 3, 4) per-class affine maps. A map tends to the identity if either image lacks the class."""
    source_mixture, target_mixture = (
        {name: torch.from_numpy(value) for name, value in arrays.items()} for arrays in (source, target)
    )
    matrices = monge_kantorovich(source_mixture["covariances"], target_mixture["covariances"], MAX_GAIN)
    maps = torch.cat([matrices, target_mixture["means"][..., None] - matrices @ source_mixture["means"][..., None]], 2)
    fraction = torch.minimum(source_mixture["shares"], target_mixture["shares"])
    presence = ((fraction - ABSENT_FRACTION) / (PRESENT_FRACTION - ABSENT_FRACTION)).clamp(0, 1)
    return torch.lerp(torch.eye(3, 4, dtype=maps.dtype), maps, presence[:, None, None])
