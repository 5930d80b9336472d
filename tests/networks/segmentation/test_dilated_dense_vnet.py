import pytest
import torch

from monai_ext.engines import ConvMuon
from monai_ext.losses import segmentation_loss
from monai_ext.metrics import overlap_scores
from monai_ext.networks import DilatedDenseVNet
from monai_ext.phantoms import volume_phantom

SMALL_ARGUMENTS = {"strides": [(2, 2, 1), 2], "channels": (8, 16, 16)}
PLAIN_ARGUMENTS = {"dense_layers": (), "dilations": (), "deep_supervision": 0, "concatenate": True, "prelu": True}


@pytest.mark.parametrize("options", [{"dense_layers": (0, 1, 2)}, PLAIN_ARGUMENTS], ids=["default", "plain"])
def test_network_overfits_phantoms(options):
    torch.manual_seed(0)
    pairs = [volume_phantom((4, 4, 6), seed) for seed in (0, 1)]
    image, label = (torch.stack([torch.from_numpy(pair[index])[None].float() for pair in pairs]) for index in (0, 1))
    image = image.clamp(-200, 200) / 100
    network, loss = DilatedDenseVNet(1, 3, **SMALL_ARGUMENTS, **options), segmentation_loss()
    optimizer = ConvMuon(network.parameters(), 0.02)
    for step in range(130):
        for group in optimizer.param_groups:  # the last steps only update the batch norm statistics
            group["lr"] = 0.02 * max(0, 1 - step / 90)
        optimizer.zero_grad()
        loss(network(image), label).backward()
        assert all(weight.grad is not None for weight in network.parameters())
        optimizer.step()
    pred = network.eval()(image).argmax(1, keepdim=True)
    for index in (1, 2):
        assert overlap_scores((pred == index).numpy(), (label == index).numpy())["dice"] > 0.9


def test_coarser_levels_are_returned_only_in_training_mode():
    network = DilatedDenseVNet(3, 4, **SMALL_ARGUMENTS, kernel_sizes=[(5, 3, 1), 3, 3])
    image = torch.randn(2, 3, 13, 10, 3)
    assert [logits.shape[1:] for logits in network(image)] == [(4, 13, 10, 3), (4, 7, 5, 3)]
    assert network.eval()(image).shape == (2, 4, 13, 10, 3)


def test_dilation_enlarges_receptive_field():
    def measure_receptive_field(dilations):
        network = DilatedDenseVNet(1, 2, **SMALL_ARGUMENTS, dilations=dilations).eval()
        for weight in network.parameters():
            torch.nn.init.constant_(weight, 0.05)
        image = torch.ones(1, 1, 96, 4, 2, requires_grad=True)
        network(image)[0, 0, 0, 0, 0].backward()
        return int(image.grad.nonzero()[:, 2].max())

    assert measure_receptive_field((1, 6)) == measure_receptive_field(()) + 6 * 4


def test_torchscript_and_export_match_eager_mode():
    network, image = DilatedDenseVNet(1, 2, **SMALL_ARGUMENTS).eval(), torch.randn(1, 1, 9, 8, 5)
    torch.testing.assert_close(torch.jit.script(network)(image), network(image))
    torch.testing.assert_close(torch.export.export(network, (image,)).module()(image), network(image))


@pytest.mark.parametrize(("options", "message"), [({"channels": (8, 8)}, "channels"), ({"kernel_sizes": 4}, "odd")])
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        DilatedDenseVNet(1, 2, **options)
