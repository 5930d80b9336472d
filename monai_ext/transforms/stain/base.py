"""The base class of the stain normalizers."""

import numpy as np
import torch
from monai.transforms import Transform

from monai_ext.transforms.stain.method import Arrays, Reference, StainMethod
from monai_ext.transforms.stain.rgb import BACKENDS, RGBInput

__all__ = ["Arrays", "Reference", "StainNormalizer"]


class StainNormalizer(StainMethod, Transform):
    """Normalize the colors of H&E images to a reference.

    The input is channel-first RGB or RGBA, single or batched, a NumPy array, Tensor or MetaTensor, on any device. The
    output has the same type, range and metadata. Transparent and non-finite pixels are treated as white. Each image of
    a batch is fitted independently, and an image without tissue is returned unchanged. To use one mapping for many
    tiles, such as those of a slide, call `estimate` once and `apply` on each tile.

    A subclass sets `method` and `shapes`, defines `fit_tiles` and `transfer`, and calls this constructor last.

    Args:
        reference: an image, the path of an image or of saved statistics, or statistics.
        max_value: the white level. Defaults to 255 for uint8 and 65535 for uint16; for floats, 1 or 255 is inferred
            from the value range of each image.

    Attributes:
        method: the method name in saved statistics.
        shapes: the shape of each array that `fit_tiles` returns.
        optional_names: the arrays that saved statistics may lack.
        margin: the receptive field radius, in pixels. Slides are read with this overlap, so it must also be a
            multiple of every stride in the method.
        target: the statistics of the reference, as arrays.
    """

    backend = BACKENDS
    _input_class = RGBInput

    def move_to_device(self, pixels: np.ndarray, device: torch.device | str) -> torch.Tensor:
        return torch.from_numpy(pixels).to(device)
