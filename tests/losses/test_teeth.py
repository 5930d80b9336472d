from types import SimpleNamespace

import torch

from monai_ext.losses import FoveatedLoss


def test_lambda_gradient_is_zero_when_squares_equal_losses():
    batch = SimpleNamespace(
        label=torch.tensor([0]), upper=torch.tensor([False]), queries_batch=[0], weight=torch.ones(1)
    )
    lambdas = torch.tensor([33.0, 2.0]).log().sqrt().requires_grad_()
    logits = dict.fromkeys(("real_logits", "fake_logits", "generator_logits"), torch.zeros(1))
    FoveatedLoss()({"points": torch.zeros(1, 33), "views": None, "lambdas": lambdas, **logits}, batch).backward()
    assert lambdas.grad.abs().max() < 1e-5
