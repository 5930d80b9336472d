import copy

import torch

from monai_ext.engines import ConvMuon


def test_step_orthogonalizes_weight_gradient_and_applies_adamw_to_bias():
    torch.manual_seed(0)
    conv = torch.nn.Conv3d(8, 16, 3)
    clone = copy.deepcopy(conv)
    for layer in (conv, clone):
        layer.bias.grad = torch.linspace(-1, 1, 16)
    gradient = torch.logspace(0, -1, 16)[:, None] * torch.randn(16, 216)
    conv.weight.grad = gradient.reshape(conv.weight.shape).clone()
    ConvMuon(conv.parameters(), 0.01, weight_decay=0).step()
    torch.optim.AdamW([clone.bias], 0.01, weight_decay=0).step()
    torch.testing.assert_close(conv.bias, clone.bias)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    step = (clone.weight - conv.weight).flatten(1)
    assert torch.cosine_similarity(step.flatten(), (left @ right).flatten(), 0) > 0.97
    assert 0.0015 < step.square().mean().sqrt() < 0.0025


def test_loaded_state_gives_identical_step():
    def train_step(network, optimizer):
        optimizer.zero_grad()
        network(torch.linspace(-1, 1, 8 * 25).reshape(1, 8, 5, 5).sin()).square().mean().backward()
        optimizer.step()

    network = torch.nn.Conv2d(8, 8, 3)
    optimizer = ConvMuon(network.parameters())
    train_step(network, optimizer)
    clone = copy.deepcopy(network)
    resumed = ConvMuon(clone.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train_step(network, optimizer)
    train_step(clone, resumed)
    torch.testing.assert_close(clone.state_dict(), network.state_dict(), rtol=0, atol=0)
