"""Segment only the part of a volume in which the classes can be."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch.nn import functional

from monai_ext.data import VolumeView
from monai_ext.inferers.segmentation.volume import VolumeInferer, choose_float_dtype
from monai_ext.ops.body_box import BODY_MARGIN, Box, find_body_box
from monai_ext.ops.components import find_bounding_box
from monai_ext.transforms import MostLikelyClass

__all__ = ["LocatingVolumeInferer"]

LOCATED_MARGIN = 8  # in voxels at the model's spacing


class LocatingVolumeInferer(VolumeInferer):
    """A `VolumeInferer` that crops to the body, and then to the classes that a pass at a coarser spacing finds.

    Everything outside the crop is background. The coarse pass only saves time: the whole body is segmented if that
    pass misses a class, or if the segmentation reaches a side of the crop.

    Args:
        args: see `VolumeInferer`.
        crop_to_body: skip the air around the body.
        coarse_factors: the voxel size of the coarse pass along each RAS axis, as a multiple of the model's. The network
            must be trained with the same `coarse_factors` of `RandVolumePatch`. None omits the pass.
        kwargs: see `VolumeInferer`.
    """

    def __init__(
        self, *args: Any, crop_to_body: bool = True, coarse_factors: Sequence[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.crop_to_body, self.coarse_factors = crop_to_body, coarse_factors

    def _predict_volume(self, image: torch.Tensor, network: Callable) -> torch.Tensor:
        view = VolumeView.of(image)
        voxel_ratios = np.array(view.to_stored_order(np.divide(view.size, view.working_size(self.spacing))))
        body_box = tuple(slice(0, length) for length in image.shape[1:])
        if self.crop_to_body:
            tight_box = find_body_box(image.as_subclass(torch.Tensor).detach().cpu().numpy(), margin=0)
            body_box = _extend_box(tight_box, BODY_MARGIN * voxel_ratios, body_box)
        box = self._locate_classes(image, network, body_box, voxel_ratios) if self.coarse_factors else body_box
        prediction = super()._predict_volume(image[:, *box], network)
        if self._is_truncated(prediction, box, body_box):
            box, prediction = body_box, super()._predict_volume(image[:, *body_box], network)
        if prediction.shape[1:] == image.shape[1:]:
            return prediction
        dtype = prediction.dtype if self.classes_only else choose_float_dtype(len(prediction) * image[0].numel())
        result = prediction.new_zeros(len(prediction), *image.shape[1:], dtype=dtype)
        if not self.classes_only:
            result[0] = 1
        result[:, *box] = prediction
        return result

    def _locate_classes(self, image: torch.Tensor, network: Callable, body_box: Box, voxel_ratios: np.ndarray) -> Box:
        body = image[:, *body_box]
        factors = voxel_ratios * VolumeView.of(image).to_stored_order(self.coarse_factors or ())
        size = np.maximum(np.round(body.shape[1:] / factors), 1).astype(int)
        values = functional.adaptive_avg_pool3d(body.as_subclass(torch.Tensor).float(), size.tolist())
        # Without a unit, the volume is reoriented but not resampled.
        coarse_image = MetaTensor(values, getattr(image, "meta", {}).get("affine"), {"mm_per_unit": 0.0})
        inferer = VolumeInferer(
            self.window, None, self.overlap, fill=self.fill, forward=self.forward, window_voxels=self.window_voxels
        )
        probabilities = inferer._predict_volume(coarse_image, network)
        classes = torch.as_tensor(MostLikelyClass()(probabilities))[0].cpu().numpy()
        if not np.bincount(classes.ravel(), minlength=len(probabilities))[1:].all():
            return body_box
        axes = zip(find_bounding_box(classes > 0), body_box, body.shape[1:] / size, strict=True)
        box = tuple(
            slice(outer.start + int(inner.start * ratio), outer.start + int(np.ceil(inner.stop * ratio)))
            for inner, outer, ratio in axes
        )
        return _extend_box(box, LOCATED_MARGIN * voxel_ratios, body_box)

    def _is_truncated(self, prediction: torch.Tensor, box: Box, body_box: Box) -> bool:
        """Return whether `prediction` has foreground on a side of `box` that lies within `body_box`."""
        for axis, (inner, outer) in enumerate(zip(box, body_box, strict=True), 1):
            for index, is_inside in ((0, inner.start > outer.start), (-1, inner.stop < outer.stop)):
                side = prediction.select(axis, index)
                if is_inside and (side if self.classes_only else side[1:] > side[0]).any():
                    return True
        return False


def _extend_box(box: Box, margins: np.ndarray, limits: Box) -> Box:
    return tuple(
        slice(max(limit.start, bounds.start - margin), min(limit.stop, bounds.stop + margin))
        for bounds, margin, limit in zip(box, np.ceil(margins).astype(int).tolist(), limits, strict=True)
    )
