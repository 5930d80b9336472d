"""Random color augmentation of H&E images."""

import itertools
from abc import abstractmethod

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import RandomizableTransform

from monai_ext.data import InputError
from monai_ext.ops.stain.formulas import shift_hsl
from monai_ext.ops.stain.mapping import map_pixels
from monai_ext.ops.stain.samples import sample_tissue
from monai_ext.ops.stain.separation import fit_macenko, perturb_stains
from monai_ext.transforms.dictionary import RandDictionaryTransform
from monai_ext.transforms.stain.rgb import BACKENDS, RGBInput

__all__ = ["RandHSLJitter", "RandHSLJitterd", "RandStainJitter", "RandStainJitterd"]


class RandColorTransform(RandomizableTransform):
    """Base class that samples parameters uniformly in [-limit, limit], independently for each image of a batch."""

    backend = BACKENDS

    def __init__(self, prob: float, max_value: float | None, limits: dict[str, float], repeats: int = 1) -> None:
        for name, value in {"prob": prob, **limits}.items():
            if not 0 <= value <= 1:
                raise InputError(f"{name} must be from 0 to 1, got {value}")
        super().__init__(prob)
        self.max_value = max_value
        self._limits = np.repeat(list(limits.values()), repeats)
        self._draws: list[np.ndarray | None] = [None]

    @abstractmethod
    def apply_draw(self, tile: torch.Tensor, draw: np.ndarray) -> torch.Tensor:
        """Apply the sampled parameters `draw` to a (3, H, W) `tile`."""

    def randomize(self, data: NdarrayOrTensor) -> None:
        count = len(data) if getattr(data, "ndim", 3) == 4 else 1
        self._draws = [
            self.R.uniform(-self._limits, self._limits) if self.R.rand() < self.prob else None for _ in range(count)
        ]

    def __call__(self, img: NdarrayOrTensor, randomize: bool = True) -> NdarrayOrTensor:
        rgb = RGBInput(img, self.max_value)
        if randomize:
            self.randomize(img)
        if all(draw is None for draw in self._draws):
            return img
        draws = itertools.cycle(self._draws)
        return rgb.map(lambda tile: tile if (draw := next(draws)) is None else self.apply_draw(tile, draw))


class RandStainJitter(RandColorTransform):
    """Scale and shift the hematoxylin and eosin concentrations independently, preserving the background.

    The stains are estimated per image. It accepts the same input as `StainNormalizer`.

    Args:
        prob: probability of transforming an image.
        scale: each concentration is multiplied by a factor in 1 ± `scale`.
        shift: an offset in ± `shift` is added to each concentration, in optical density.
        max_value: see `StainNormalizer`.
    """

    def __init__(
        self, prob: float = 0.5, scale: float = 0.25, shift: float = 0.05, max_value: float | None = None
    ) -> None:
        super().__init__(prob, max_value, {"scale": scale, "shift": shift}, repeats=2)

    def apply_draw(self, tile: torch.Tensor, draw: np.ndarray) -> torch.Tensor:
        pixels = sample_tissue([tile], 2048)
        return tile if pixels is None else perturb_stains(tile, fit_macenko(pixels).stains, 1 + draw[:2], draw[2:])


class RandHSLJitter(RandColorTransform):
    """Add independent random offsets to the HSL lightness and saturation of an image.

    This is the color augmentation of sections 3.3.2 and 3.4.2 of the thesis. Like a change of illumination, it also
    affects the background. It accepts the same input as `StainNormalizer`.

    Args:
        prob: probability of transforming an image.
        lightness: maximum absolute lightness offset, in [0, 1].
        saturation: maximum absolute saturation offset, in [0, 1].
        max_value: see `StainNormalizer`.
    """

    def __init__(
        self, prob: float = 0.5, lightness: float = 0.25, saturation: float = 0.25, max_value: float | None = None
    ) -> None:
        super().__init__(prob, max_value, {"lightness": lightness, "saturation": saturation})

    def apply_draw(self, tile: torch.Tensor, draw: np.ndarray) -> torch.Tensor:
        return map_pixels(shift_hsl, tile, draw)


class RandStainJitterd(RandDictionaryTransform):
    """Dictionary form of `RandStainJitter`. All keys share the sampled parameters."""

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 0.5,
        scale: float = 0.25,
        shift: float = 0.05,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, RandStainJitter(prob, scale, shift, max_value), allow_missing_keys)


class RandHSLJitterd(RandDictionaryTransform):
    """Dictionary form of `RandHSLJitter`. All keys share the sampled parameters."""

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 0.5,
        lightness: float = 0.25,
        saturation: float = 0.25,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, RandHSLJitter(prob, lightness, saturation, max_value), allow_missing_keys)
