"""Restoration of the fine luminance detail that a color map flattened or distorted."""

import torch
import torch.nn.functional as F

from monai_ext.ops.stain.formulas import compute_tissue_weight
from monai_ext.ops.stain.pixels import convert_to_uint8, convert_to_unit_range

LUMINANCE_WEIGHTS = (0.2125, 0.7154, 0.0721)
CELL_SIZE = 4  # local statistics are computed on a grid of cells, which is 16 times cheaper
DETAIL_MARGIN = 3 * CELL_SIZE  # the receptive field radius
NOISE_VARIANCE = 0.03**2  # SSIM's constant
HALF_STRENGTH = 130  # the sensitivity at which half of the detail is restored


def restore_detail(original: torch.Tensor, mapped: torch.Tensor, fraction: float = 1.0) -> torch.Tensor:
    """Add a `fraction` of the luminance detail that `mapped` lacks. Images are (3, H, W), uint8 or float in [0, 1].

    The local mean of `mapped`, and thereby its color, is kept. An error is visible in inverse proportion to the local
    variance, so the detail is restored in smooth regions, while strong edges keep the contrast of `mapped`.
    """
    before, after = convert_to_unit_range(original), convert_to_unit_range(mapped)
    weights = before.new_tensor(LUMINANCE_WEIGHTS)[:, None, None]
    luminance = (before * weights).sum(0, keepdim=True)
    difference = luminance - (after * weights).sum(0, keepdim=True)
    mean, mean_square, mean_difference = (
        F.avg_pool2d(values, CELL_SIZE, ceil_mode=True) for values in (luminance, luminance.square(), difference)
    )
    sensitivity = 1 / (2 * (mean_square - mean.square()) + NOISE_VARIANCE)
    sums = _average_cells(_average_cells(torch.cat([sensitivity * mean_difference, sensitivity])))
    strength = fraction / (1 + HALF_STRENGTH / _average_cells(sensitivity))
    coarse = torch.cat([strength, sums[:1] / sums[1:]])[None]
    height, width = original.shape[1:]
    strength, local_mean = F.interpolate(coarse, scale_factor=CELL_SIZE, mode="bilinear")[0, :, :height, :width]
    detail = difference.sub_(local_mean).mul_(strength).mul_(compute_tissue_weight(before.unbind()))
    result = (after + detail).clamp_(0, 1)
    return convert_to_uint8(result) if mapped.dtype == torch.uint8 else result


def _average_cells(values: torch.Tensor) -> torch.Tensor:
    return F.avg_pool2d(values, 3, 1, 1, count_include_pad=False)
