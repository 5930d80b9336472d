import pytest
import torch
from monai.losses import DiceLoss
from torch.nn import functional

from monai_ext.losses import LesionDiceLoss, dice_error


def test_loss_equals_sum_of_monai_losses():
    torch.manual_seed(0)
    logits, label = torch.randn(3, 3, 8, 8), torch.randint(3, (3, 1, 8, 8))
    label[2] = 0
    options = {"include_background": False, "to_onehot_y": True, "softmax": True, "smooth_nr": 1, "smooth_dr": 1}
    dice = DiceLoss(batch=True, **options)(logits, label) + DiceLoss(**options)(logits[:2], label[:2])
    expected = dice / 2 + functional.cross_entropy(logits, label[:, 0])
    assert LesionDiceLoss()(logits, label) == pytest.approx(float(expected), abs=1e-5)


def test_dice_error_is_zero_for_correct_and_one_for_wrong_predictions():
    lesion, empty = torch.zeros(2, 1, 16, 16)
    lesion[:, :8] = 1
    pred = torch.stack([lesion, empty, lesion, empty])
    errors = dice_error(30 * torch.cat([1 - pred, pred], dim=1), torch.stack([lesion, empty, empty, lesion]))
    assert errors.tolist() == pytest.approx([0, 0, 1, 1], abs=0.01)
