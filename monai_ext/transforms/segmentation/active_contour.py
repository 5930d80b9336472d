"""The active contour as a post-processing transform."""

import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type, convert_to_tensor

from monai_ext.data import SliceView
from monai_ext.data.views.slices import resize_slices
from monai_ext.networks import ActiveContourLayer
from monai_ext.transforms.dictionary import DictionaryTransform

__all__ = ["ActiveContour", "ActiveContourd"]


class ActiveContour(Transform):
    """Apply `ActiveContourLayer` to probabilities (K, H, W), or slice by slice to (K, X, Y, Z).

    An image larger than `max_side` is processed downsampled to that size, for contours that scale with the image.
    """

    def __init__(
        self,
        iterations: int = 30,
        window: int = 15,
        smoothness: float = 1.0,
        band: int = 10,
        max_side: int | None = None,
    ) -> None:
        self.max_side = max_side
        self.layer = ActiveContourLayer(iterations, window, smoothness, band)

    def __call__(self, probabilities: NdarrayOrTensor, image: NdarrayOrTensor) -> NdarrayOrTensor:  # type: ignore[override]
        if probabilities.shape[1:] != image.shape[1:] or image.ndim not in (3, 4):
            raise ValueError(
                f"expected channel-first probabilities and image of one 2D or 3D size, "
                f"got {tuple(probabilities.shape)} and {tuple(image.shape)}"
            )
        view = SliceView.of(convert_to_tensor(image, track_meta=True))
        result = convert_to_tensor(probabilities, torch.float32, track_meta=False).clone()
        values = convert_to_tensor(image, device=result.device, track_meta=False)
        size = list(view.slices(values).shape[2:])
        working_size = view.working_size(tuple(size), min(1, (self.max_side or max(size)) / max(size)))
        slice_pairs = zip(view.slices(result).split(1), view.slices(values).split(1), strict=True)
        for probability_slice, image_slice in slice_pairs:
            inputs = resize_slices(probability_slice, working_size), resize_slices(image_slice.float(), working_size)
            probability_slice.copy_(resize_slices(self.layer(*inputs), size))
        return convert_to_dst_type(result, probabilities)[0]


class ActiveContourd(DictionaryTransform):
    """Dictionary form of `ActiveContour`; ``image_key`` holds the image."""

    def __init__(
        self,
        keys: KeysCollection,
        image_key: str = "image",
        iterations: int = 30,
        window: int = 15,
        smoothness: float = 1.0,
        band: int = 10,
        max_side: int | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(
            keys, ActiveContour(iterations, window, smoothness, band, max_side), allow_missing_keys, [image_key]
        )
