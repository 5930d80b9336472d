"""The segmentation losses that a config selects by name."""

from collections.abc import Sequence

import torch
from monai.losses import DiceLoss, TverskyLoss
from torch import nn

from monai_ext.data import InputError
from monai_ext.losses.deep_supervision import MultiLevelLoss
from monai_ext.losses.labels import compute_cross_entropy, convert_to_class_indices
from monai_ext.losses.lesion_dice import LesionDiceLoss

__all__ = ["BalancedCrossEntropyLoss", "segmentation_loss"]


class BalancedCrossEntropyLoss(nn.Module):
    """Weighted cross-entropy of logits (B, K, *size) and class indices (B, 1, *size) or a one-hot label.

    Voxels with the class index -1 are ignored.

    Args:
        weights: one weight per class, background first. The default is the inverse square root of the class's voxel
            count in the batch.
    """

    handles_ignored_voxels = True

    def __init__(self, weights: Sequence[float] | None = None) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        class_count, target = logits.shape[1], convert_to_class_indices(label, logits).long()
        if self.weights is None:
            weights = (target.flatten() + 1).bincount(minlength=class_count + 1)[1:].clamp_min(1).to(logits).rsqrt()
        elif len(self.weights) == class_count:
            weights = logits.new_tensor(self.weights)
        else:
            raise InputError(f"class_weights must be {class_count} numbers, background first, got {self.weights!r}")
        return compute_cross_entropy(logits.log_softmax(1), target, weights)


def segmentation_loss(
    name: str = "dice_ce", tversky_beta: float = 0.7, class_weights: Sequence[float] | None = None
) -> nn.Module:
    """Build a loss of logits and class indices. For deep supervision it accepts a list of logits, finest first.

    Args:
        name: ``dice_ce`` (`LesionDiceLoss`), ``dice``, ``jaccard``, ``tversky`` or ``weighted_ce``.
        tversky_beta: the weight of false negatives; false positives are weighted by ``1 - tversky_beta``.
        class_weights: the weights of ``weighted_ce``; see `BalancedCrossEntropyLoss`.
    """
    overlap_options: dict = {"include_background": False, "to_onehot_y": True, "softmax": True, "batch": True}
    losses: dict = {
        "dice_ce": LesionDiceLoss(),
        "dice": DiceLoss(**overlap_options),
        "jaccard": DiceLoss(**overlap_options, jaccard=True),
        "tversky": TverskyLoss(**overlap_options, alpha=1 - tversky_beta, beta=tversky_beta),
        "weighted_ce": BalancedCrossEntropyLoss(class_weights),
    }
    if name not in losses:
        raise InputError(f"loss_name must be one of {', '.join(losses)}; got {name!r}")
    if not 0 <= tversky_beta <= 1:
        raise InputError(f"tversky_beta must be from 0 to 1, got {tversky_beta!r}")
    return MultiLevelLoss(losses[name])
