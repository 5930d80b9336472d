"""The dense CRF as a layer over pixels or voxels."""

from collections.abc import Sequence

import torch
from torch import nn

from monai_ext.ops import GaussianKernel, dense_crf
from monai_ext.ops.crf.graph import convert_to_plain_tensor
from monai_ext.ops.crf.mean_field import check_schedule

__all__ = ["DenseCRF"]


class DenseCRF(nn.Module):
    """Refine probabilities (B, K, *size) along an image (B, C, *size), in 1 to 3 dimensions.

    The two kernels are those of Krähenbühl and Koltun (2011); `monai_ext.ops.dense_crf` has the update.
    With K = 1 the map is the foreground's probability. Unlike MONAI's `CRF` it takes probabilities, not logits.

    Args:
        smoothness_weight: the weight of the kernel on position alone.
        smoothness_sigma: its width in cells: a number, or one for each axis.
        appearance_weight: the weight of the kernel on position and the image's values.
        appearance_sigma: its width in cells.
        feature_sigma: its width in the image's values: a number, or one for each channel.
        standardize: interpret `feature_sigma` in standard deviations of each channel of each image, so that the
            range of intensities does not matter. The paper uses the image's intensity units.
        iterations: the number of mean-field steps.
        solver: "standard" or "proximal".
        learnable: train the two weights. They stay positive, and one that starts at 0 stays there.

    Example:
        >>> DenseCRF()(torch.full((1, 1, 8, 8), 0.7), torch.rand(1, 3, 8, 8)).min() > 0.7
        tensor(True)
    """

    def __init__(
        self,
        smoothness_weight: float = 1.0,
        smoothness_sigma: float | Sequence[float] = 1.0,
        appearance_weight: float = 3.0,
        appearance_sigma: float | Sequence[float] = 3.0,
        feature_sigma: float | Sequence[float] = 0.5,
        standardize: bool = True,
        iterations: int = 10,
        solver: str = "standard",
        learnable: bool = False,
    ) -> None:
        super().__init__()
        check_schedule(iterations, solver)
        self.smoothness = GaussianKernel(smoothness_weight, smoothness_sigma)
        self.appearance = GaussianKernel(appearance_weight, appearance_sigma, feature_sigma=feature_sigma)
        self.standardize, self.iterations, self.solver = standardize, iterations, solver
        self.log_gains = nn.Parameter(torch.zeros(2)) if learnable else None

    def forward(self, probabilities: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
        sizes = [(*tensor.shape[:1], *tensor.shape[2:]) for tensor in (probabilities, image)]
        if sizes[0] != sizes[1] or not 3 <= image.ndim <= 5:
            raise ValueError(
                "expected probabilities (B, K, *size) and an image (B, C, *size) of one size with 1 to 3 axes, "
                f"got {tuple(probabilities.shape)} and {tuple(image.shape)}"
            )
        result = torch.empty_like(probabilities, dtype=torch.result_type(probabilities, 1.0))  # keeps the metadata
        pairs = zip(
            convert_to_plain_tensor(probabilities).to(result.dtype), convert_to_plain_tensor(image), strict=True
        )
        return result.copy_(torch.stack([self._refine_image(maps, values) for maps, values in pairs]))

    def _refine_image(self, maps: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if self.standardize:
            values = values.flatten(1).to(torch.promote_types(values.dtype, torch.float32))
            variance, mean = torch.var_mean(values, 1, correction=0, keepdim=True)
            values = ((values - mean) / variance.masked_fill(variance == 0, 1).sqrt()).unflatten(1, maps.shape[1:])
        gains = (1.0, 1.0) if self.log_gains is None else self.log_gains.exp()
        smoothness, appearance = self.smoothness, self.appearance
        kernels = [
            GaussianKernel(smoothness.weight * gains[0], smoothness.sigma),
            GaussianKernel(appearance.weight * gains[1], appearance.sigma, values, appearance.feature_sigma),
        ]
        classes = torch.cat([1.0 - maps, maps]) if len(maps) == 1 else maps
        return dense_crf(classes, kernels, self.iterations, solver=self.solver)[-len(maps) :]
