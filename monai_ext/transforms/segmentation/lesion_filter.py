"""Remove predicted lesions with a low peak probability."""

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type, convert_to_tensor

from monai_ext.ops.components import label_components
from monai_ext.transforms.dictionary import DictionaryTransform

__all__ = ["DropUnsureLesions", "DropUnsureLesionsd"]


class DropUnsureLesions(Transform):
    """In probabilities (K, *size), set to background each connected lesion whose maximum is below `min_peak`.

    Unlike a higher threshold, this leaves the contours of the other lesions unchanged.
    """

    def __init__(self, min_peak: float = 0.98) -> None:
        self.min_peak = min_peak

    def __call__(self, img: NdarrayOrTensor) -> NdarrayOrTensor:
        probabilities = convert_to_tensor(img, track_meta=False).clone()
        foreground = 1 - probabilities[0].cpu().numpy()
        components = label_components(foreground > 0.5)
        is_low_confidence = np.arange(components.max() + 1) > 0
        is_low_confidence[components[foreground >= self.min_peak]] = False
        if is_low_confidence.any():
            dropped = torch.from_numpy(is_low_confidence[components]).to(probabilities.device)
            probabilities.masked_fill_(dropped, 0)[0].masked_fill_(dropped, 1)
        return convert_to_dst_type(probabilities, img)[0]


class DropUnsureLesionsd(DictionaryTransform):
    """Dictionary form of `DropUnsureLesions`."""

    def __init__(self, keys: KeysCollection, min_peak: float = 0.98, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, DropUnsureLesions(min_peak), allow_missing_keys)
