import numpy as np
import pytest
import timm
import torch

from monai_ext.engines import ConvMuon
from monai_ext.losses import PatchLoss
from monai_ext.networks import InceptionPatchNet, OrientedPatchNet, PatchClassifier, PatchEnsemble, ResidualPatchNet
from monai_ext.phantoms import slide_phantom

REGION = torch.from_numpy(slide_phantom((260, 340), [(130, 240, 90, 70)]))


def train_network(network, size, steps, lr, optimizer_class=ConvMuon):
    tiles = [slide_phantom((400, 400), lesions) for lesions in ([], [(200, 200, 300, 300)])]
    patches = torch.stack(
        [torch.from_numpy(tile[:, offset:, offset:][:, :size, :size]) for offset in (50, 90) for tile in tiles]
    )
    labels, optimizer = torch.tensor([0, 1, 0, 1]), optimizer_class(network.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := PatchLoss(0)(network(patches), labels)).backward()
        assert all(weight.grad is not None for weight in network.parameters())
        optimizer.step()
    return loss.item()


def create_ensemble(stride=16):
    return PatchEnsemble([OrientedPatchNet(stride=stride), ResidualPatchNet(stride)])


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    network = create_ensemble()
    assert train_network(network, 64, 15, 0.002) < 0.05  # the sum over both members
    return network.eval()


@pytest.mark.parametrize("stride", [16, 32])
@torch.no_grad()
def test_dense_pass_equals_patchwise_inference(network, stride):
    (strided := create_ensemble(stride).eval()).load_state_dict(network.state_dict())
    mask = torch.rand((260 - 228) // stride + 1, (340 - 228) // stride + 1) < 0.7
    dense = strided.describe_region(REGION, mask)
    assert dense.logits[:, 1].std() > 0.002
    torch.testing.assert_close(dense, PatchClassifier.describe_region(strided, REGION, mask), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_tall_region_streams_without_seams(network):
    region = REGION[:, :, 100:328].repeat(1, 4, 1)
    mask = (torch.arange((4 * 260 - 228) // 16 + 1) % 5 == 0)[:, None]
    expected = PatchClassifier.describe_region(network, region, mask)
    torch.testing.assert_close(network.describe_region(region, mask), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_shallow_network_has_smaller_patch_and_equal_dense_pass():
    network = ResidualPatchNet(depths=(1, 1, 1), num_classes=3).eval()
    dense = network.describe_region(region := REGION[:, :196, :212])
    assert (network.patch_size, dense.logits.shape) == (180, (6, 3))
    torch.testing.assert_close(dense, PatchClassifier.describe_region(network, region), atol=1e-4, rtol=1e-4)


def test_max_pool_is_equal_with_and_without_gradients(network):
    patch = REGION[None, :, :231, :230]
    with torch.no_grad():
        actual = network(patch)
    torch.testing.assert_close(actual, network(patch))


@torch.no_grad()
def test_reflection_padding_matches_unpadded_interior(network):
    residual = network.members[1]
    # An unpadded feature is centered 73 px in. A padded one is centered on a multiple of 16.
    unpadded, padded = (residual.compute_features(part[None]) for part in (REGION[:, 7:, 7:], REGION[:, :224, :224]))
    torch.testing.assert_close(unpadded[..., :4, :4], padded[..., 5:9, 5:9], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_oriented_network_is_rotation_and_reflection_invariant(network):
    patch = REGION[:, 50:146, 90:186]
    views = torch.stack(
        [view.rot90(rotation_count, (1, 2)) for view in (patch, patch.flip(1)) for rotation_count in range(4)]
    )
    logits = network.members[0](views)
    torch.testing.assert_close(logits, logits[:1].expand(8, 2), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_ensemble_supports_export_and_torchscript(network):
    patch = REGION[None, :, :228, :228].float()
    torch.testing.assert_close(torch.export.export(network, (patch,)).module()(patch), network(patch))
    torch.testing.assert_close(torch.jit.script(network)(patch), network(patch))


@pytest.mark.slow
def test_inception_learns_and_returns_both_descriptors():
    torch.manual_seed(0)
    network = InceptionPatchNet()
    assert train_network(network, 299, 3, 0.0003, torch.optim.AdamW) < 0.75  # chance level is 0.97 over both heads
    with torch.no_grad():
        actual = network.eval().describe_region(torch.zeros(3, 299, 363), torch.tensor([[False, True]]))
    assert [part.shape for part in actual] == [(1, 2), (1, 768), (1, 32)]


@pytest.mark.parametrize(
    ("network_class", "layer", "timm_layer"),
    [(ResidualPatchNet, "blocks.4.conv2", "layer3.0.conv2"), (InceptionPatchNet, "backbone.Mixed_7c", "Mixed_7c")],
)
def test_pretrained_weights_load_into_matching_layers(monkeypatch, network_class, layer, timm_layer):
    network, create, sources = network_class(), timm.create_model, []

    def create_without_download(name, pretrained, **options):
        sources.append(create(name, **options))
        return sources[0]

    monkeypatch.setattr(timm, "create_model", create_without_download)
    network.load_pretrained()
    torch.testing.assert_close(
        network.get_submodule(layer).state_dict(), sources[0].get_submodule(timm_layer).state_dict()
    )


@pytest.mark.parametrize(
    ("create_network", "shape"),
    [
        (lambda: ResidualPatchNet(depths=(1, 1, 1)), (96, 96)),
        (lambda: ResidualPatchNet(stride=32, depths=(1, 1, 1)), (32, 32)),
        (lambda: ResidualPatchNet(depths=(1, 1, 1)), (95, 64)),
        (create_ensemble, (112, 112)),
    ],
)
def test_orientation_logits_equal_those_of_separately_padded_views(create_network, shape):
    network, patch = create_network().eval(), torch.randint(256, (3, *shape), dtype=torch.uint8)
    margins = [((network.patch_size - side + 1) // 2, (network.patch_size - side) // 2) for side in shape]
    padded = np.pad(patch.numpy(), [(0, 0), *margins], "symmetric")
    views = [np.flip(view, axes) for view in (padded, padded.mT) for axes in ((), (2,), (1,), (1, 2))]
    with torch.no_grad():
        expected = network(torch.from_numpy(np.stack(views)))
        assert expected.std(0).min() > 1e-5
        torch.testing.assert_close(network.classify_orientations(patch), expected, atol=1e-6, rtol=1e-5)
