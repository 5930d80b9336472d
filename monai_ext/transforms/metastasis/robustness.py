"""Augmentation that makes a patch classifier robust to stain normalization, defocus and JPEG compression."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import RandomizableTransform
from PIL import Image, ImageFilter

from monai_ext.data import InputError
from monai_ext.ops.stain.pixels import convert_to_uint8, convert_to_unit_range
from monai_ext.transforms.dictionary import RandDictionaryTransform
from monai_ext.transforms.stain.base import StainNormalizer
from monai_ext.transforms.stain.classical import MacenkoNormalize, ReinhardNormalize, VahadaneNormalize
from monai_ext.transforms.stain.rgb import BACKENDS, RGBInput

__all__ = ["RandScanArtifacts", "RandScanArtifactsd", "RandStainNormalize", "RandStainNormalized"]


class RandStainNormalize(RandomizableTransform):
    """Apply one normalizer, drawn uniformly, so that a network also accepts normalized images.

    Args:
        normalizers: the normalizers to draw from; by default Macenko, Reinhard and Vahadane.
        prob: the probability that an image is normalized.
    """

    backend = BACKENDS

    def __init__(self, normalizers: Sequence[StainNormalizer] | None = None, prob: float = 0.3) -> None:
        super().__init__(prob)
        self.normalizers = list(normalizers or (MacenkoNormalize(), ReinhardNormalize(), VahadaneNormalize()))
        self._index = 0

    def randomize(self, data: Any = None) -> None:
        super().randomize(None)
        self._index = self.R.randint(len(self.normalizers))

    def __call__(self, img: NdarrayOrTensor, randomize: bool = True) -> NdarrayOrTensor:
        if randomize:
            self.randomize()
        return self.normalizers[self._index](img) if self._do_transform else img


class RandScanArtifacts(RandomizableTransform):
    """Simulate defocus with a Gaussian blur, then JPEG compression. It takes the same input as `StainNormalizer`.

    Args:
        prob: the probability of each of the two artifacts.
        max_sigma: the maximum standard deviation of the blur, in pixels.
        min_quality: the minimum JPEG quality, from 1 to 95.
    """

    backend = BACKENDS

    def __init__(self, prob: float = 0.25, max_sigma: float = 1.0, min_quality: int = 40) -> None:
        if max_sigma < 0 or not 1 <= min_quality <= 95:
            raise InputError(f"expected max_sigma >= 0 and 1 <= min_quality <= 95, got {max_sigma} and {min_quality}")
        super().__init__(prob)
        self.max_sigma, self.min_quality = max_sigma, min_quality
        self._sigma, self._quality = 0.0, 0

    def randomize(self, data: Any = None) -> None:
        self._sigma = self.R.uniform(0, self.max_sigma) if self.R.rand() < self.prob else 0.0
        self._quality = int(self.R.randint(self.min_quality, 96)) if self.R.rand() < self.prob else 0

    def __call__(self, img: NdarrayOrTensor, randomize: bool = True) -> NdarrayOrTensor:
        if randomize:
            self.randomize()
        return RGBInput(img).map(self._degrade_tile) if self._sigma or self._quality else img

    def _degrade_tile(self, tile: torch.Tensor) -> torch.Tensor:
        image = Image.fromarray(convert_to_uint8(tile).permute(1, 2, 0).cpu().numpy())
        if self._sigma:
            image = image.filter(ImageFilter.GaussianBlur(self._sigma))
        if self._quality:
            image.save(encoded := BytesIO(), "JPEG", quality=self._quality)
            image = Image.open(encoded)
        result = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().to(tile.device)
        return result if tile.dtype == torch.uint8 else convert_to_unit_range(result)


class RandStainNormalized(RandDictionaryTransform):
    """Dictionary form of `RandStainNormalize`. All keys get the same normalizer."""

    def __init__(
        self,
        keys: KeysCollection,
        normalizers: Sequence[StainNormalizer] | None = None,
        prob: float = 0.3,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, RandStainNormalize(normalizers, prob), allow_missing_keys)


class RandScanArtifactsd(RandDictionaryTransform):
    """Dictionary form of `RandScanArtifacts`. All keys get the same draw."""

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 0.25,
        max_sigma: float = 1.0,
        min_quality: int = 40,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, RandScanArtifacts(prob, max_sigma, min_quality), allow_missing_keys)
