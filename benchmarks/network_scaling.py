"""Time networks, inferers and the loss at a typical size and at ten times that, against MONAI's closest equivalents.

All run in float32. Weights are random, which does not affect the time. The inferers share one trivial network.
"""

from collections.abc import Callable
from functools import partial

import torch
from monai.inferers import SliceInferer, SlidingWindowInferer
from monai.losses import DiceCELoss
from monai.networks import nets
from torch import nn

from benchmarks._harness import print_growth, time_interleaved
from monai_ext import inferers, losses, networks
from monai_ext.bundle import open_workflow

Pair = tuple[Callable, Callable]


def _build_default_network(bundle: str) -> nn.Module:
    return open_workflow(bundle, "inference").parser.get_parsed_content("network_def").eval()


def _build_monai_unet(spatial_dims: int, channels: int) -> nn.Module:
    """Build the UNet of MONAI's tutorials, which is also the accuracy baseline."""
    return nets.UNet(
        spatial_dims, channels, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch"
    ).eval()


def _make_volume_inferers() -> Pair:
    network = nn.Conv3d(1, 2, 1)
    peer = SlidingWindowInferer((64,) * 3, overlap=0.25, mode="gaussian")
    return partial(inferers.VolumeInferer((64,) * 3), network=network), lambda image: peer(image, network).softmax(1)


def _make_slice_inferers() -> Pair:
    network, ours = nn.Conv2d(1, 2, 1), inferers.SlicewiseInferer()
    return partial(ours, network=network), lambda x: SliceInferer(2, roi_size=x.shape[2:4], sw_batch_size=4)(
        x, network
    ).softmax(1)


def _make_losses() -> Pair:
    peer = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
    ours = losses.LesionDiceLoss()
    return lambda logits: ours(logits, logits[:, :1] > 0.5), lambda logits: peer(logits, (logits[:, :1] > 0.5).float())


# The title, the typical input shape, the axis that is scaled, and a factory of the two callables.
JOBS: list[tuple[str, tuple[int, ...], int, Callable[[], Pair]]] = [
    (
        "Lesion network; UNet",
        (1, 3, 256, 256),
        2,
        lambda: (networks.DilatedDenseUNet(2, 3, 2, stem_stride=4).eval(), _build_monai_unet(2, 3)),
    ),
    (
        "The same for small lesions; BasicUNet",
        (8, 3, 48, 48),
        0,
        lambda: (networks.DilatedDenseUNet(2, 3, 2, subpixel=True).eval(), nets.BasicUNet(2, 3, 2).eval()),
    ),
    (
        "Salient network; FlexibleUNet",
        (1, 3, 224, 224),
        0,
        lambda: (
            _build_default_network("salient_object_segmentation"),
            nets.FlexibleUNet(3, 2, "efficientnet-b0").eval(),
        ),
    ),
    (
        "V-Net; SegResNet",
        (1, 1, 64, 64, 64),
        2,
        lambda: (_build_default_network("volume_vnet_segmentation"), nets.SegResNet(init_filters=16).eval()),
    ),
    (
        "V-Net; UNet",
        (1, 1, 64, 64, 64),
        2,
        lambda: (_build_default_network("volume_vnet_segmentation"), _build_monai_unet(3, 1)),
    ),
    (
        "Patch network; ResNet-18",
        (8, 3, 96, 96),
        0,
        lambda: (
            _build_default_network("lymph_node_metastasis_wsi"),
            nets.TorchVisionFCModel("resnet18", 2, pool=None).eval(),
        ),
    ),
    ("`VolumeInferer`; `SlidingWindowInferer`", (1, 1, 100, 120, 110), 2, _make_volume_inferers),
    ("`SlicewiseInferer`; `SliceInferer`", (1, 1, 240, 240, 20), 4, _make_slice_inferers),
    ("`LesionDiceLoss`; `DiceCELoss`", (8, 2, 128, 128), 0, _make_losses),
]


@torch.no_grad()
def main(arguments: list[str]) -> None:
    times = {}
    for title, shape, axis, make_pair in JOBS:
        ours, peer = make_pair()
        base_input = torch.rand(shape)
        times[title] = [
            time_interleaved({"ours": partial(ours, image), "peer": partial(peer, image)}, repeats)
            for image, repeats in ((base_input, 5), (torch.cat([base_input] * 10, axis), 1))
        ]
    print_growth(times)
