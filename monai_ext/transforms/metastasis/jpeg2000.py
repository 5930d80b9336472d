"""A round trip through JPEG 2000, as in the thesis's section 3.4."""

import io
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.data import MetaTensor
from monai.transforms import RandomizableTransform, Transform
from PIL import Image

from monai_ext.data import InputError
from monai_ext.ops.stain.pixels import convert_to_uint8
from monai_ext.transforms.dictionary import DictionaryTransform, RandDictionaryTransform
from monai_ext.transforms.stain.rgb import BACKENDS, RGBInput

__all__ = ["JPEG2000Compress", "JPEG2000Compressd", "RandJPEG2000Compress", "RandJPEG2000Compressd"]

THESIS_RATIOS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 164, 256)
RATIO_KEY = "jpeg2000_ratio"


class JPEG2000Compress(Transform):
    """Compress an RGB image with the 9/7 wavelet and decode it again. It takes the same input as `StainNormalizer`.

    The actual ratio differs from the requested one where the image needs fewer bytes, or where the headers alone
    need more. `compress` returns it, and a MetaTensor gets it as ``meta["jpeg2000_ratio"]``.

    Args:
        ratio: the size of the 8-bit pixels over that of the code stream. 1 leaves the image uncompressed.
        levels: the number of wavelet decomposition levels. An image with a side under ``2**levels`` gets as many as
            fit.
        max_value: see `StainNormalizer`.
    """

    backend = BACKENDS

    def __init__(self, ratio: float = 24, levels: int = 6, max_value: float | None = None) -> None:
        if not (isinstance(ratio, int | float) and 1 <= ratio < np.inf):
            raise InputError(f"ratio must be a finite number >= 1, got {ratio!r}")
        if not 0 <= levels <= 32:
            raise InputError(f"levels must be from 0 to 32, got {levels}")
        self.ratio, self.levels, self.max_value = ratio, levels, max_value

    def __call__(self, img: NdarrayOrTensor) -> NdarrayOrTensor:
        return self.compress(img)[0]

    def compress(self, img: NdarrayOrTensor) -> tuple[NdarrayOrTensor, float]:
        """Return the decoded image and the actual compression ratio, which is pooled over the images of a batch."""
        rgb, ratios = RGBInput(img, self.max_value), []

        def compress_tile(tile: torch.Tensor) -> torch.Tensor:
            if self.ratio == 1:
                ratios.append(1.0)
                return tile
            pixels, stream = convert_to_uint8(tile).permute(1, 2, 0).cpu().numpy(), io.BytesIO()
            resolutions = min(self.levels + 1, min(pixels.shape[:2]).bit_length())
            options = {"quality_mode": "rates", "quality_layers": [self.ratio], "num_resolutions": resolutions}
            Image.fromarray(pixels).save(stream, "JPEG2000", irreversible=True, mct=1, no_jp2=True, **options)
            ratios.append(pixels.size / stream.getbuffer().nbytes)
            return torch.from_numpy(np.array(Image.open(stream))).permute(2, 0, 1).contiguous().to(tile.device)

        result, actual_ratio = rgb.map(compress_tile), compute_pooled_ratio(ratios)
        if isinstance(result, MetaTensor):
            result.meta[RATIO_KEY] = actual_ratio
        return result, actual_ratio


class RandJPEG2000Compress(RandomizableTransform):
    """`JPEG2000Compress` at a ratio drawn from a list, which makes a network tolerate compression.

    Args:
        prob: the probability that a call compresses.
        ratios: the compression ratios, which are sampled uniformly.
        levels: see `JPEG2000Compress`.
        max_value: see `StainNormalizer`.
    """

    backend = BACKENDS

    def __init__(
        self,
        prob: float = 0.5,
        ratios: Sequence[float] = THESIS_RATIOS[1:],
        levels: int = 6,
        max_value: float | None = None,
    ) -> None:
        if not 0 <= prob <= 1 or not len(ratios):
            raise InputError(f"expected prob from 0 to 1 and at least one ratio, got {prob} and {ratios}")
        super().__init__(prob)
        self._codecs = [JPEG2000Compress(ratio, levels, max_value) for ratio in (1, *ratios)]
        self._codec_index = 0

    def randomize(self, data: Any = None) -> None:
        self._codec_index = self.R.randint(1, len(self._codecs)) if self.R.rand() < self.prob else 0

    def __call__(self, img: NdarrayOrTensor, randomize: bool = True) -> NdarrayOrTensor:
        if randomize:
            self.randomize()
        return self.compress(img)[0]

    def compress(self, img: NdarrayOrTensor) -> tuple[NdarrayOrTensor, float]:
        """Call `JPEG2000Compress.compress` with the most recently sampled ratio."""
        return self._codecs[self._codec_index].compress(img)


class JPEG2000Compressd(DictionaryTransform):
    """Dictionary form of `JPEG2000Compress`. The actual ratio is stored in ``KEY_jpeg2000_ratio``."""

    def __init__(
        self,
        keys: KeysCollection,
        ratio: float = 24,
        levels: int = 6,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, JPEG2000Compress(ratio, levels, max_value), allow_missing_keys)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return _compress_keys(self, data)


class RandJPEG2000Compressd(RandDictionaryTransform):
    """Dictionary form of `RandJPEG2000Compress`. All keys get one ratio; each reports as in `JPEG2000Compressd`."""

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 0.5,
        ratios: Sequence[float] = THESIS_RATIOS[1:],
        levels: int = 6,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, RandJPEG2000Compress(prob, ratios, levels, max_value), allow_missing_keys)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        self.randomize(None)
        return _compress_keys(self, data)


def compute_pooled_ratio(ratios: Sequence[float]) -> float:
    """Return the overall compression ratio of equally large images: the harmonic mean of `ratios`."""
    return len(ratios) / sum(1 / ratio for ratio in ratios)


def _compress_keys(dictionary_transform: DictionaryTransform, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    result = dict(data)
    for key in dictionary_transform.key_iterator(data):
        result[key], result[f"{key}_{RATIO_KEY}"] = dictionary_transform.transform.compress(data[key])
    return result
