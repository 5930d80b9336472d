"""Postprocess a volume's prediction: a dense CRF near the foreground, and a connected component filter."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type, convert_to_tensor
from scipy import ndimage

from monai_ext.data import SliceView
from monai_ext.ops.components import label_foreground_pixels
from monai_ext.transforms.dense_crf import ApplyDenseCRF
from monai_ext.transforms.dictionary import DictionaryTransform

__all__ = ["BlockwiseCRF", "BlockwiseCRFd", "FilterPieces", "FilterPiecesd"]

BLOCK_SIZE = 64
BLOCK_MARGIN = 6
MIN_FOREGROUND_PROBABILITY = 0.05  # below it, the CRF does not change the class


class FilterPieces(Transform):
    """Remove connected components from class indices, (1, X, Y, Z), per class and with full connectivity.

    Unlike MONAI's ``RemoveSmallObjects``, it has a threshold per class and processes only each class's bounding box.

    Args:
        single: the classes of which only the largest component is kept.
        min_mm3: the minimum component volume of classes 1, 2, ... Voxels of unknown size count as 1 mm³.
    """

    def __init__(self, single: Sequence[int] = (), min_mm3: Sequence[float] = ()) -> None:
        self.single, self.min_mm3 = single, dict(enumerate(min_mm3, 1))

    def __call__(self, img: NdarrayOrTensor) -> NdarrayOrTensor:
        values = convert_to_tensor(img, track_meta=False).cpu().numpy()[0]
        classes = values.astype(np.uint8 if values.dtype == np.uint8 else np.int16)
        voxel_mm3 = _get_voxel_size(img).prod()
        for index, box in enumerate(ndimage.find_objects(classes), 1):
            if box is not None:
                inside = classes[box] == index
                component_ids = label_foreground_pixels(inside)
                sizes = np.bincount(component_ids)
                is_kept = sizes * voxel_mm3 >= self.min_mm3.get(index, 0)
                if index in self.single:
                    is_kept &= sizes == sizes.max()
                classes[box][inside] = is_kept[component_ids] * classes.dtype.type(index)
                del inside, component_ids  # before the next class allocates its own
        return convert_to_dst_type(classes[None], img)[0]


class BlockwiseCRF(Transform):
    """Apply `ApplyDenseCRF` to probabilities, (K, X, Y, Z), only in the blocks that may contain foreground.

    The time is proportional to the foreground, and the working memory is that of one block for any volume size.

    Args:
        weight: the weight of the appearance kernel.
        sigma: its spatial standard deviation, in voxels of the finest axis.
        feature_sigma: its standard deviation in intensity, in the units of the normalized image.
        iterations: number of mean-field iterations.
    """

    def __init__(
        self, weight: float = 1.0, sigma: float = 1.0, feature_sigma: float = 0.5, iterations: int = 5
    ) -> None:
        self.weight, self.sigma, self.feature_sigma, self.iterations = weight, sigma, feature_sigma, iterations

    def __call__(self, img: NdarrayOrTensor, image: NdarrayOrTensor) -> NdarrayOrTensor:  # type: ignore[override]
        probabilities, intensities = (convert_to_tensor(values, track_meta=False) for values in (img, image))
        voxel_mm, result = _get_voxel_size(image), probabilities.clone()
        crf = ApplyDenseCRF(
            smoothness_weight=0.0,
            appearance_weight=self.weight,
            appearance_sigma=(self.sigma * voxel_mm.min() / voxel_mm).tolist(),
            feature_sigma=self.feature_sigma,
            standardize=False,
            iterations=self.iterations,
        )
        for corner in itertools.product(*(range(0, length, BLOCK_SIZE) for length in result.shape[1:])):
            background = probabilities[0][_make_slices(corner, np.add(corner, BLOCK_SIZE))]
            candidates = (background < 1 - MIN_FOREGROUND_PROBABILITY).nonzero().cpu().numpy()
            if len(candidates):
                low, high = corner + candidates.min(0), corner + candidates.max(0) + 1
                start = np.maximum(low - BLOCK_MARGIN, 0)
                padded_box = _make_slices(start, high + BLOCK_MARGIN)
                refined = torch.as_tensor(crf(probabilities[padded_box].float(), intensities[padded_box]))
                result[_make_slices(low, high)] = refined[_make_slices(low - start, high - start)]
        return convert_to_dst_type(result, img)[0]


def _make_slices(start: Any, stop: Any) -> tuple[Any, ...]:
    return (..., *map(slice, start, stop))


def _get_voxel_size(volume: Any) -> np.ndarray:
    if volume.ndim != 4:
        raise ValueError(f"expected a volume shaped (C, X, Y, Z), got {tuple(volume.shape)}")
    voxel_mm = SliceView.of(volume).voxel_mm
    return np.ones(3) if voxel_mm is None else voxel_mm


class FilterPiecesd(DictionaryTransform):
    """Dictionary form of `FilterPieces`."""

    def __init__(
        self,
        keys: KeysCollection,
        single: Sequence[int] = (),
        min_mm3: Sequence[float] = (),
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, FilterPieces(single, min_mm3), allow_missing_keys)


class BlockwiseCRFd(DictionaryTransform):
    """Dictionary form of `BlockwiseCRF`; ``image_key`` holds the normalized image."""

    def __init__(
        self,
        keys: KeysCollection,
        image_key: str = "image",
        weight: float = 1.0,
        sigma: float = 1.0,
        feature_sigma: float = 0.5,
        iterations: int = 5,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, BlockwiseCRF(weight, sigma, feature_sigma, iterations), allow_missing_keys, [image_key])
