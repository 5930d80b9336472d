import torch

from monai_ext.losses import false_positive_margin


def test_false_positive_margin_is_zero_for_other_patches():
    logits = torch.tensor([[0.0, 2.0], [2.0, 0.0], [2.0, 0.0], [0.0, 2.0]])
    assert (false_positive_margin(logits, torch.tensor([0, 0, 1, 1])) > 0).tolist() == [True, False, False, False]
