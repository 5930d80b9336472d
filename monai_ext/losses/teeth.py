"""Losses of the tooth networks. Each takes a network's training outputs and the batch from `collate_jaws`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_ext.ops.teeth.arch import TEETH_PER_JAW

__all__ = ["FoveatedLoss", "MaskMCNetLoss"]

MIN_LAMBDA = 0.1


def compute_pose_loss(views: Tensor | None, jaws: Any) -> Tensor:
    """Return the crown segmentation and position regression loss of the pose network's output `views`."""
    if views is None:
        return torch.zeros(())
    crown = jaws.view_targets[:, 0]
    errors = functional.smooth_l1_loss(views[:, 1:], jaws.view_targets[:, 1:], reduction="none") / 10
    position_errors = errors[:, 0] + errors[:, 1] + 3 * errors[:, 2]
    crown_loss = functional.binary_cross_entropy_with_logits(views[:, 0], crown)
    return 2 * crown_loss + _compute_mean(position_errors, crown)


def _compute_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp_min(1e-6)


def _compute_bce(logits: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, target.float(), reduction="none")


def _get_class_targets(jaws: Any) -> Tensor:
    """Return each query's class: 0 for the gingiva, then the lower and the upper tooth indices."""
    return jaws.label + TEETH_PER_JAW * ((jaws.label > 0) & jaws.upper[jaws.queries_batch])


class MaskMCNetLoss(nn.Module):
    """The loss of Eq. 5.8, plus the losses of the pose network and of the per-point outputs.

    Args:
        weights: the weights of the detection, localization and mask terms. The thesis uses equal weights.
        balance_masks: weight the foreground and background points of the boxes equally, as the thesis does.
    """

    def __init__(self, weights: tuple[float, float, float] = (4.0, 0.5, 4.0), balance_masks: bool = False) -> None:
        super().__init__()
        self.weights, self.balance_masks = weights, balance_masks

    def forward(self, outputs: Mapping[str, Any], jaws: Any) -> Tensor:
        is_foreground, errors = outputs["target_masks"], _compute_bce(outputs["masks"], outputs["target_masks"])
        terms = (
            functional.mse_loss(outputs["iou"], outputs["target_iou"]),
            (outputs["residuals"] - outputs["target_residuals"]).square().sum() / max(1, outputs["residuals"].numel()),
            (_compute_mean(errors, is_foreground) + _compute_mean(errors, ~is_foreground)) / 2
            if self.balance_masks
            else errors.mean(),
        )
        points = outputs["points"]
        loss = compute_pose_loss(outputs["views"], jaws) + sum(
            weight * term for weight, term in zip(self.weights, terms, strict=True)
        )
        if points is None:
            return loss
        is_tooth = jaws.label > 0
        centers = points.new_zeros(len(jaws.upper), TEETH_PER_JAW + 1, 3)
        centers[jaws.boxes_batch, jaws.slots] = jaws.boxes[:, :3]
        offsets = centers[jaws.queries_batch, jaws.label] - jaws.queries[:, :3]
        offset_errors = functional.smooth_l1_loss(points[:, 1:4], offsets, reduction="none", beta=0.5).sum(1)
        classes = (_get_class_targets(jaws) - 1).clamp_min(0)
        class_errors = functional.cross_entropy(points[:, 4:], classes, reduction="none")
        loss = loss + _compute_bce(points[:, 0], is_tooth).mean()
        return loss + _compute_mean(0.2 * offset_errors + 0.7 * class_errors, is_tooth)


class FoveatedLoss(nn.Module):
    """The fovea-weighted cross-entropy of Eq. 5.2, plus the adversarial terms of Eq. 5.4 if the network has them.

    The cross-entropy is a weighted mean, not a sum. The segmenter minimizes -log D, and the regularizer is the
    logarithm of the product of the squared weights; the thesis has log D and the product without the logarithm.

    Args:
        adversary_weight: a constant factor on the segmenter's adversarial loss, in addition to its learned weight.
    """

    def __init__(self, adversary_weight: float = 1.0) -> None:
        super().__init__()
        self.adversary_weight = adversary_weight

    def forward(self, outputs: Mapping[str, Any], jaws: Any) -> Tensor:
        errors = functional.cross_entropy(outputs["points"], _get_class_targets(jaws), reduction="none")
        pointwise = _compute_mean(errors, jaws.weight)
        pose_loss = compute_pose_loss(outputs["views"], jaws)
        if "lambdas" not in outputs:
            return pointwise + pose_loss
        discriminator_loss = (
            functional.softplus(-outputs["real_logits"]) + functional.softplus(outputs["fake_logits"])
        ).mean()
        generator_loss = functional.softplus(-outputs["generator_logits"]).mean()
        squares = outputs["lambdas"].square().clamp_min(MIN_LAMBDA**2)
        terms = torch.stack([pointwise, generator_loss]) / squares + squares.log()
        return terms[0] + self.adversary_weight * terms[1] + discriminator_loss + pose_loss
