import pytest
import torch
from monai.networks import one_hot

from monai_ext.losses import BalancedCrossEntropyLoss, LesionDiceLoss, dice_error

FUNCTIONS = [LesionDiceLoss(), BalancedCrossEntropyLoss(), dice_error]


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_one_hot_label_equals_class_indices(function, class_count):
    label = torch.randint(class_count, (2, 1, 8, 8))
    logits = 20 * one_hot(label, class_count) + torch.randn(2, class_count, 8, 8)
    actual = function(logits, one_hot(label, class_count))
    torch.testing.assert_close(actual, function(logits, label))
    assert actual.max() < 1e-3


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("logit_channels", "label_channels", "message"), [(1, 1, "one channel per class"), (3, 2, "one-hot")]
)
def test_mismatched_channels_are_rejected(function, logit_channels, label_channels, message):
    with pytest.raises(ValueError, match=message):
        function(torch.zeros(2, logit_channels, 8, 8), torch.zeros(2, label_channels, 8, 8))
