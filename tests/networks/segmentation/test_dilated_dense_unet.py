import json

import pytest
import torch
from torch import nn

from monai_ext.bundle import list_presets
from monai_ext.data import InputError
from monai_ext.losses import LesionDiceLoss
from monai_ext.metrics import overlap_scores
from monai_ext.networks import BottleneckDenseBlock, DilatedDenseUNet


def read_preset_arguments(name, bundle="lesion_2d_segmentation"):
    overlay = json.loads(list_presets(bundle)[name].read_text())
    return {key.split("#")[1]: value for key, value in overlay.items() if key.startswith("network_def#")}


def make_noisy_squares(count, spatial_dims, side):
    label = torch.zeros(count, 1, *[side] * spatial_dims)
    for item in label:
        item[(0, *(slice(start, start + side // 2) for start in torch.randint(side // 2, [spatial_dims]).tolist()))] = 1
    return label + 0.7 * torch.randn_like(label), label


NARROW_ARGUMENTS = {"channels": [8, 8, 16, 16, 16], "growth_rate": 4}
VARIANTS = {
    "default": {},
    "subpixel": {"subpixel": True},
    **{name: read_preset_arguments(name) | NARROW_ARGUMENTS for name in ("paper", "dense_unet", "unet")},
    **{
        f"salient {name}": read_preset_arguments(name, "salient_object_segmentation") | NARROW_ARGUMENTS
        for name in ("paper", "plain")
    },
    "backbone": {"backbone": "test_resnet", "channels": [8, 8, 16, 16, 16], "dense_layers": [0] * 5},
}


@pytest.mark.parametrize(("name", "spatial_dims"), [("default", 3), *((name, 2) for name in VARIANTS)])
def test_network_learns_to_segment_held_out_noisy_squares(name, spatial_dims):
    torch.manual_seed(0)
    network, side = DilatedDenseUNet(spatial_dims, 1, 2, **VARIANTS[name]), 32 if spatial_dims == 2 else 24
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(60):
        image, label = make_noisy_squares(4 if spatial_dims == 2 else 2, spatial_dims, side)
        optimizer.zero_grad()
        LesionDiceLoss()(network(image), label).backward()
        optimizer.step()
    image, label = make_noisy_squares(4, spatial_dims, side)
    assert overlap_scores(network.eval()(image).argmax(1).numpy() > 0, label[:, 0].numpy() > 0)["dice"] > 0.85


@pytest.mark.parametrize("size", [(1, 1), (33, 70), (5, 17, 40)])
@pytest.mark.parametrize("stride", [1, 2, 4])
@pytest.mark.parametrize("subpixel", [False, True])
def test_output_matches_any_input_size_and_class_count(size, stride, subpixel):
    network = DilatedDenseUNet(len(size), 5, 3, stem_stride=stride, subpixel=subpixel).eval()
    assert network(torch.rand(1, 5, *size)).shape == (1, 3, *size)


@pytest.mark.parametrize(
    ("name", "block_count", "dilations"), [("paper", 5, {1, 2, 4, 8, 16}), ("dense_unet", 5, {1}), ("unet", 0, {1})]
)
def test_presets_match_paper_architectures(name, block_count, dilations):
    with torch.device("meta"):
        modules = list(DilatedDenseUNet(2, 1, 2, **read_preset_arguments(name)).modules())
    assert sum(isinstance(module, BottleneckDenseBlock) for module in modules) == block_count
    assert {module.dilation[0] for module in modules if isinstance(module, nn.Conv2d)} == dilations
    if name == "unet":  # Ronneberger's 64-to-1024 UNet has 31 million, of which 2 are saved by interpolating
        assert round(sum(parameter.numel() for parameter in modules[0].parameters()) / 1e6) == 29


@pytest.mark.parametrize("name", ["resnet19", "test_vit"])
def test_unsupported_backbone_is_rejected(name):
    with pytest.raises(InputError, match=name):
        DilatedDenseUNet(2, 3, 2, backbone=name)


@pytest.mark.parametrize("backbone", [None, "test_convnext"])
def test_torchscript_matches_eager_mode(backbone):
    network, image = DilatedDenseUNet(2, 3, 2, backbone=backbone).eval(), torch.rand(1, 3, 45, 70)
    torch.testing.assert_close(torch.jit.script(network)(image), network(image))


@pytest.mark.gpu
def test_gpu_matches_cpu():
    network, image = DilatedDenseUNet(2, 3, 2).eval(), torch.rand(1, 3, 45, 70)
    torch.testing.assert_close(network(image), network.cuda()(image.cuda()).cpu(), atol=1e-2, rtol=0)
