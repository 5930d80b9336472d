import torch
from monai.losses import DeepSupervisionLoss, DiceCELoss

from monai_ext.losses import MultiLevelLoss


def test_multi_level_loss_equals_monai_deep_supervision():
    loss, label = DiceCELoss(to_onehot_y=True, softmax=True), torch.randint(3, (2, 1, 8, 8)).float()
    levels, stack = [torch.randn(2, 3, side, side) for side in (8, 4, 2)], torch.randn(2, 2, 3, 8, 8)
    for outputs, as_list in [(levels, levels), (levels[0], levels[:1]), (stack, list(stack.unbind(1)))]:
        torch.testing.assert_close(MultiLevelLoss(loss)(outputs, label), DeepSupervisionLoss(loss)(as_list, label))
