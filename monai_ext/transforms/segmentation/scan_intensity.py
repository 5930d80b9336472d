"""Intensity augmentation that simulates scanner variation, about 5 times as fast as MONAI's separate transforms."""

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Randomizable, Transform
from monai.utils import convert_to_dst_type, convert_to_tensor

from monai_ext.ops.warping import sample_smooth_noise
from monai_ext.transforms.dictionary import RandDictionaryTransform

__all__ = ["RandScanIntensity", "RandScanIntensityd"]


class RandScanIntensity(Randomizable, Transform):
    """Apply random gamma, bias field, contrast, brightness and noise per channel to a normalized image or volume.

    Args:
        strength: scales all effects. 1 suits MR; CT, whose values are calibrated, needs less.
        swap_prob: the probability of replacing one channel with another, which simulates a missing sequence.
        slices: the number of slices concatenated along the channel axis. All get the same parameters.
    """

    def __init__(self, strength: float = 1.0, swap_prob: float = 0.25, slices: int = 1) -> None:
        self.strength, self.swap_prob, self.slices = strength, swap_prob, slices

    def randomize(self, data: NdarrayOrTensor) -> None:
        if data.ndim not in (3, 4):
            raise ValueError(f"expected an image shaped (C, H, W) or (C, X, Y, Z), got {tuple(data.shape)}")
        random, channels = self.R, len(data) // self.slices
        order = np.arange(channels)
        if random.rand() < self.swap_prob:
            order[random.randint(channels)] = random.randint(channels)
        self._order = np.concatenate([order + channels * index for index in range(self.slices)])
        samples = torch.tensor(self.strength * random.uniform(-1, 1, (3, channels))).float()
        gamma, contrast, shift = samples.repeat(1, self.slices).reshape(3, -1, *[1] * (data.ndim - 1))
        self._gamma, self._contrast, self._shift = (0.4 * gamma).exp(), (0.4 * contrast).exp(), 0.6 * shift
        bias_field = sample_smooth_noise(random, 1, 3, tuple(data.shape[1:]))
        self._shading = 1 + bias_field * (0.3 * self.strength * random.rand())
        self._noise = 0.25 * self.strength * random.rand() * (random.rand() < 0.3)
        self._noise_seed = random.randint(2**31)

    def __call__(self, img: NdarrayOrTensor, randomize: bool = True) -> NdarrayOrTensor:
        if randomize:
            self.randomize(img)
        values = convert_to_tensor(img, torch.float32, track_meta=False)[self._order]
        gamma, contrast, shift, shading = (
            parameter.to(values.device) for parameter in (self._gamma, self._contrast, self._shift, self._shading)
        )
        # The gamma curve has fixed points at the minimum and at 0, the mean tissue intensity.
        minimum = values.amin(tuple(range(1, values.ndim)), keepdim=True)
        span = (-minimum).clamp_min(0.5)
        values = ((values - minimum) / span + 1e-6).log_().mul_(gamma).exp_().mul_(shading)
        values = torch.addcmul(minimum * contrast + shift, values, span * contrast)
        if self._noise:
            noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(self._noise_seed))
            values.add_(noise.to(values.device), alpha=self._noise)
        return convert_to_dst_type(values, img, dtype=torch.float32)[0]


class RandScanIntensityd(RandDictionaryTransform):
    """Dictionary form of `RandScanIntensity`."""

    def __init__(
        self,
        keys: KeysCollection,
        strength: float = 1.0,
        swap_prob: float = 0.25,
        slices: int = 1,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, RandScanIntensity(strength, swap_prob, slices), allow_missing_keys)
