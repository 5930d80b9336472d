"""Augmentation of spectra (spectra, bins), with independent random parameters for each spectrum."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import RandomizableTransform

from monai_ext.data import InputError
from monai_ext.ops.spectra.components import compute_principal_components
from monai_ext.ops.spectra.signal import shift_and_scale
from monai_ext.transforms.dictionary import RandDictionaryTransform
from monai_ext.transforms.spectra.signal import check_positive, convert_to_rows, restore_format

__all__ = ["RandFancyPCA", "RandFancyPCAd", "RandSpectrumJitter", "RandSpectrumJitterd"]


class RandFancyPCA(RandomizableTransform):
    """Multiply the variance along each principal component by a random factor: the thesis's variant of Fancy PCA.

    A spectrum x becomes ``x + sum_k (sqrt(f_k) - 1) <x - mean, v_k> v_k``. The thesis decomposes the full covariance;
    here only the leading components are scaled, and the covariance is never formed.

    Args:
        spectra: the training spectra (spectra, bins) from which the components are computed.
        components: the number of components.
        factors: the minimum and maximum of f.
        prob: the probability of augmenting each spectrum.
    """

    def __init__(
        self, spectra: Any, components: int = 32, factors: Sequence[float] = (1.0, 1.7), prob: float = 0.5
    ) -> None:
        super().__init__(prob)
        if len(factors) != 2 or not 0 <= factors[0] <= factors[1]:
            raise InputError(f"factors must be (low, high) with 0 <= low <= high, got {factors!r}")
        self.mean, self.directions = compute_principal_components(
            convert_to_rows(spectra), check_positive("components", components)
        )
        self.factors, self._mean_scores = factors, self.directions @ self.mean

    def randomize(self, data: NdarrayOrTensor) -> None:
        count = math.prod(data.shape[:-1])
        factors = self.R.uniform(self.factors[0], self.factors[1], (count, len(self.directions)))
        self._scale_offsets = torch.from_numpy((np.sqrt(factors) - 1) * (self.R.random((count, 1)) < self.prob))

    def __call__(self, spectra: NdarrayOrTensor, randomize: bool = True) -> NdarrayOrTensor:
        if spectra.shape[-1:] != self.mean.shape:
            raise InputError(
                f"the components have {len(self.mean)} bins, but the input has shape {tuple(spectra.shape)}"
            )
        if randomize:
            self.randomize(spectra)
        parts = self._mean_scores, self.directions, self._scale_offsets
        if type(spectra) is np.ndarray:  # avoids a copy
            values = spectra.reshape(-1, len(self.mean)).astype(np.float32, copy=False)
            mean, directions, scale_offsets = (part.float().cpu().numpy() for part in parts)
            change = (values @ directions.T - mean) * scale_offsets @ directions
            return np.add(change, values, out=change).reshape(spectra.shape)
        rows = convert_to_rows(spectra)
        scores, axes, amounts = (part.to(rows) for part in parts)
        return restore_format(rows.addmm((rows @ axes.T - scores) * amounts, axes), spectra)


class RandSpectrumJitter(RandomizableTransform):
    """Randomly shift spectra along the m/z axis, to simulate calibration drift, and scale them.

    Args:
        drift: the maximum shift in bins. Use 0 for peak lists, whose adjacent bins are unrelated.
        gain: the maximum relative change in intensity.
    """

    def __init__(self, drift: float = 1.0, gain: float = 0.1) -> None:
        super().__init__()
        if not (drift >= 0 and 0 <= gain < 1):
            raise InputError(f"expected drift >= 0 and 0 <= gain < 1, got drift={drift!r} and gain={gain!r}")
        self.drift, self.gain = drift, gain

    def randomize(self, data: NdarrayOrTensor) -> None:
        shifts, gains = self.R.random_sample((2, math.prod(data.shape[:-1]))) - 0.5
        self._shifts, self._gains = 2 * self.drift * shifts, 1 + 2 * self.gain * gains

    def __call__(
        self, spectra: NdarrayOrTensor, randomize: bool = True, rows: np.ndarray | None = None
    ) -> NdarrayOrTensor:
        """Augment `spectra` or, if `rows` is given, ``spectra[rows]`` without an intermediate copy."""
        if randomize:
            self.randomize(spectra if rows is None else rows[:, None])
        if rows is not None:
            return shift_and_scale(convert_to_rows(spectra), rows, self._shifts, self._gains)
        return restore_format(
            shift_and_scale(convert_to_rows(spectra), np.arange(len(self._gains)), self._shifts, self._gains), spectra
        )


class RandFancyPCAd(RandDictionaryTransform):
    """Dictionary form of `RandFancyPCA`."""

    def __init__(
        self,
        keys: KeysCollection,
        spectra: Any,
        components: int = 32,
        factors: Sequence[float] = (1.0, 1.7),
        prob: float = 0.5,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, RandFancyPCA(spectra, components, factors, prob), allow_missing_keys)


class RandSpectrumJitterd(RandDictionaryTransform):
    """Dictionary form of `RandSpectrumJitter`."""

    def __init__(
        self, keys: KeysCollection, drift: float = 1.0, gain: float = 0.1, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, RandSpectrumJitter(drift, gain), allow_missing_keys)
