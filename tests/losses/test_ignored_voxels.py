import pytest
import torch
from monai.losses import DiceCELoss, DiceLoss, FocalLoss, GeneralizedDiceLoss

from monai_ext.losses import MultiLevelLoss, dice_error, segmentation_loss

OPTIONS = {"to_onehot_y": True, "softmax": True}
NAMED_LOSSES = {name: segmentation_loss(name) for name in ("dice_ce", "dice", "jaccard", "tversky", "weighted_ce")}
MONAI_LOSSES = [DiceCELoss(**OPTIONS), GeneralizedDiceLoss(**OPTIONS), FocalLoss(to_onehot_y=True)]


def make_label():
    label = torch.randint(3, (2, 1, 8, 8), dtype=torch.int16)
    label[..., 4:] = -1
    return label


@pytest.mark.parametrize("name", NAMED_LOSSES)
def test_named_loss_equals_that_of_the_labeled_part(name):
    loss, logits, label = NAMED_LOSSES[name], torch.randn(2, 3, 8, 8), make_label()
    torch.testing.assert_close(loss(logits, label), loss(logits[..., :4], label[..., :4]))


@pytest.mark.parametrize("loss", [*MONAI_LOSSES, *NAMED_LOSSES.values()], ids=lambda loss: type(loss).__name__)
def test_ignored_voxels_get_no_gradient_at_any_level(loss):
    levels, label = [torch.randn(2, 3, side, side, requires_grad=True) for side in (8, 4)], make_label()
    for gradient in torch.autograd.grad(MultiLevelLoss(loss)(levels, label), levels):
        labeled, ignored = gradient.chunk(2, -1)
        assert labeled.any()
        assert not ignored.any()
    value = MultiLevelLoss(loss)(levels, torch.full_like(label, -1))
    assert value.isfinite()
    assert not torch.autograd.grad(value, levels)[0].any()


def test_sigmoid_loss_and_mining_error_ignore_voxels():
    loss, logits, label = DiceLoss(sigmoid=True), torch.randn(2, 2, 8, 8), make_label().clamp(max=1)
    torch.testing.assert_close(MultiLevelLoss(loss)(logits[:, :1], label), loss(logits[:, :1, :, :4], label[..., :4]))
    torch.testing.assert_close(dice_error(logits, label), dice_error(logits * (label >= 0), label))
