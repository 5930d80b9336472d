import re

import pytest
import torch

from monai_ext.losses import SoftLabelLoss


def test_gradient_is_zero_where_prediction_equals_label():
    label = torch.tensor([0.0001, 0.3, 0.8])
    logits = torch.stack([torch.zeros(3), label.logit()], 1).requires_grad_()
    SoftLabelLoss(1.0)(logits, label).backward()
    assert logits.grad.abs().max() < 1e-6


@pytest.mark.parametrize("label_shape", [(3, 1, 4, 5), (3, 2, 4, 5), (3, 5, 4), (3,)])
def test_label_with_wrong_shape_is_rejected(label_shape):
    with pytest.raises(ValueError, match=rf"label must have shape \(3, 4, 5\).*got {re.escape(str(label_shape))}"):
        SoftLabelLoss()(torch.zeros(3, 2, 4, 5), torch.zeros(label_shape))
