"""The input of the color transforms, as a batch of tensors."""

from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TransformBackends

from monai_ext.data import InputError
from monai_ext.transforms.stain.rgb_array import RGBArray

BACKENDS = [TransformBackends.TORCH, TransformBackends.NUMPY]


class RGBInput(RGBArray):
    """An `RGBArray` whose `batch` is a plain Tensor, whether `img` is a NumPy array, a Tensor or a MetaTensor."""

    def _unwrap_image(self, img: Any) -> torch.Tensor:
        if isinstance(img, np.ndarray):
            return torch.from_numpy(super()._unwrap_image(img))
        if not isinstance(img, torch.Tensor):
            raise InputError(f"expected a NumPy array or a tensor, got {type(img).__name__}")
        return img.as_tensor() if isinstance(img, MetaTensor) else img

    def _wrap_batch(self, batch: torch.Tensor) -> Any:
        result = super()._wrap_batch(batch)
        if isinstance(self.image, MetaTensor):
            return MetaTensor(result).copy_meta_from(self.image)
        return result.numpy() if isinstance(self.image, np.ndarray) else result
