import pytest
import torch
from monai.data import DataLoader
from monai.engines import SupervisedTrainer
from torch import nn

from monai_ext.losses import SoftLabelLoss
from monai_ext.networks import GaborClassifier, MultiSliceFCN, TriplanarCNN, project_features
from monai_ext.networks.needle.layers import FoldedConv

PAPER_CNN = {"filters": [32, 48, 64, 96], "pooling": [[1, 1], [1, 1], [1, 1], [7, 6]], "dense": [128, 64]}
SMALL_VGG = {"channels": [8] * 5, "convolutions": [1] * 5, "dense": [16, 16], "decoder": [8, 8], "pooled": True}
NETWORKS = {
    "shared": lambda: TriplanarCNN(),
    "independent": lambda: TriplanarCNN(shared=False),
    "compact": lambda: MultiSliceFCN(3),
    "vgg": lambda: MultiSliceFCN(3, first_stride=1, **SMALL_VGG),
}


@pytest.mark.parametrize(("shared", "taps"), [(True, 2160), (False, 6480)])
def test_paper_cnn_has_published_kernel_tap_count(shared, taps):
    layers = [layer for layer in TriplanarCNN(**PAPER_CNN, shared=shared).modules() if isinstance(layer, nn.Conv2d)]
    assert sum(layer.out_channels * 9 for layer in layers) == taps


@pytest.mark.parametrize("name", NETWORKS)
def test_network_overfits_bright_band(name):
    network, rows = NETWORKS[name](), torch.arange(21)
    band = ((rows - torch.tensor([3, 9, 11, 17])[:, None]).abs() < 4).float()[:, :, None].expand(4, 21, 21)
    image = band[:, None] + 0.1 * torch.randn(4, 3, 21, 21)
    label = band[:, 10, 10] if isinstance(network, TriplanarCNN) else band
    optimizer = torch.optim.Adam(network.parameters(), 0.01 if name == "vgg" else 0.003)
    for _ in range(80 if name == "vgg" else 30):
        optimizer.zero_grad()
        SoftLabelLoss(0.1)(logits := network(image), label).backward()
        optimizer.step()
    assert all(weight.grad is not None for weight in network.parameters())
    assert (logits.argmax(1) == label).float().mean() > 0.9


def test_scripted_fcn_accepts_any_size():
    network, slices = MultiSliceFCN().eval(), torch.randn(1, 9, 13, 30)
    torch.testing.assert_close(torch.jit.script(network)(slices), network(slices))
    assert network(slices).shape == (1, 2, 13, 30)


def test_folded_norm_matches_batch_norm():
    layer, maps = FoldedConv(3, 5, 2, 1, normalized=True), 2 + torch.randn(4, 3, 9, 9)
    nn.init.normal_(layer.norm.weight)
    nn.init.normal_(layer.norm.bias)
    layer(maps)
    torch.testing.assert_close(layer.eval()(maps), layer.norm(layer.conv(maps)).relu())


def test_pooling_with_remainder_is_rejected():
    with pytest.raises(ValueError, match="does not tile"):
        TriplanarCNN(pooling=[[2, 2], [1, 1], [1, 1], [1, 1]])


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_gpu_matches_cpu(name):
    network, planes = NETWORKS[name]().eval(), torch.randn(2, 3, 21, 21)
    expected = network(planes)
    torch.testing.assert_close(network.cuda()(planes.cuda()).cpu(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("name", NETWORKS)
def test_supervised_trainer_updates_all_parameters(name):
    network, images = NETWORKS[name](), torch.randn(4, 3, 21, 21)
    labels = (images[:, 1, 10, 10] if isinstance(network, TriplanarCNN) else images[:, 1]).sigmoid()
    initial = {key: value.detach().clone() for key, value in network.named_parameters()}
    loader = DataLoader([{"image": x, "label": y} for x, y in zip(images, labels, strict=True)], batch_size=2)
    trainer = SupervisedTrainer("cpu", 2, loader, network, torch.optim.Adam(network.parameters()), SoftLabelLoss(0.1))
    trainer.run()
    assert trainer.state.iteration == 4
    assert 0 < trainer.state.output[0]["loss"] < torch.inf
    assert [key for key, value in network.named_parameters() if value.equal(initial[key])] == []


def test_deconvnet_matches_transposed_convolutions():
    network, inputs = (
        nn.Sequential(FoldedConv(1, 3, 1, 1, False), FoldedConv(3, 4, 1, 1, False)),
        torch.randn(1, 1, 7, 7),
    )
    activations = network(inputs).detach()
    signal = activations * (torch.arange(4) == activations.amax((0, 2, 3)).argmax())[:, None, None]
    for layer in reversed(network):
        signal = nn.functional.conv_transpose2d(signal.relu(), layer.conv.weight, padding=1)
    torch.testing.assert_close(project_features(network.eval(), inputs)[1], signal)


def test_gabor_classifier_is_invariant_to_axis_permutation():
    network, cube = GaborClassifier().eval(), torch.randn(9, 9, 9)
    logits = network(torch.stack([cube, cube.permute(2, 0, 1), cube.flip(1), cube.roll(1, 0)]))[:, :, 4, 4]
    torch.testing.assert_close(logits[1:3], logits[:1].expand(2, 2))
    assert not logits[3].allclose(logits[0])
