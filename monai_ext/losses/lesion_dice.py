"""A Dice loss for batches in which many patches have no lesion."""

import torch
from torch import nn

from monai_ext.losses.deep_supervision import split_levels
from monai_ext.losses.labels import compute_cross_entropy, convert_to_class_indices

__all__ = ["LesionDiceLoss", "dice_error"]


class LesionDiceLoss(nn.Module):
    """Half the batch Dice loss, half the mean Dice loss of the patches with a lesion, plus cross-entropy.

    Batch Dice penalizes false positives but is dominated by large lesions; per-patch Dice weights small lesions fully
    but is uninformative on empty patches. The inputs are logits (B, K, *size), and class indices (B, 1, *size) or a
    one-hot label. Voxels with the class index -1 are ignored.

    Args:
        cross_entropy: the weight of the cross-entropy term.
    """

    handles_ignored_voxels = True

    def __init__(self, cross_entropy: float = 1.0) -> None:
        super().__init__()
        self.cross_entropy = cross_entropy

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        label, log_probabilities = convert_to_class_indices(label, logits), logits.log_softmax(1)
        overlap, predicted, target = _compute_dice_sums(log_probabilities[:, 1:].exp(), label)
        is_present = target > 0
        patch_loss = (_compute_dice_loss(overlap, predicted, target) * is_present).sum() / is_present.sum().clamp_min(1)
        batch_loss = _compute_dice_loss(overlap.sum(0), predicted.sum(0), target.sum(0)).mean()
        cross_entropy = compute_cross_entropy(log_probabilities, label)
        return (patch_loss + batch_loss) / 2 + self.cross_entropy * cross_entropy


def dice_error(logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    """Compute one minus the soft Dice of each example, for hard example mining. It is near 0 for a true negative."""
    logits = split_levels(logits, label)[0]
    label = convert_to_class_indices(label, logits)
    overlap, predicted, target = (sums.sum(1) for sums in _compute_dice_sums(logits.softmax(1)[:, 1:], label))
    return _compute_dice_loss(overlap, predicted, target, smoothing=label[0].numel() / 500)


def _compute_dice_sums(
    probabilities: torch.Tensor, label: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    probabilities = (probabilities * (label >= 0) if label.dtype.is_signed else probabilities).flatten(2)
    class_indices = torch.arange(1, probabilities.shape[1] + 1, device=label.device)
    one_hot = (label.flatten(2) == class_indices[:, None]).to(probabilities.dtype)
    return (probabilities * one_hot).sum(2), probabilities.sum(2), one_hot.sum(2)


def _compute_dice_loss(
    overlap: torch.Tensor, predicted: torch.Tensor, target: torch.Tensor, smoothing: float = 1.0
) -> torch.Tensor:
    return 1 - (2 * overlap + smoothing) / (predicted + target + smoothing)
