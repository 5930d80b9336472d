import pytest
import torch

from monai_ext.bundle import list_presets
from monai_ext.bundle.location import read_json
from monai_ext.networks import IsotopeNet, dilations_for_field
from monai_ext.networks.spectra.isotope import DILATIONNET1, LogPeaks, _LocallyConnected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dilations": DILATIONNET1},
        {"dilations": [[1, 3], [9, 27], [16, 48], [144, 48]]},
        {"dilations": DILATIONNET1, "strided_conv": 1},
        {"dilations": DILATIONNET1, "strides": [1, 5, 3, 3], "peak_width": 2},
    ],
)
def test_receptive_field_matches_gradient_support(options):
    network, image = IsotopeNet(6000, **options).double().eval(), torch.ones(1, 1, 6000).double().requires_grad_()
    for weight in network.blocks.parameters():
        torch.nn.init.constant_(weight, 0.1)
    features = network.blocks(network.peaks(image))[0, 0]
    features[len(features) // 2].backward()
    reached = image.grad[0, 0].nonzero()
    assert network.receptive_field == reached.max() - reached.min() + 1


@pytest.mark.parametrize("strided_conv", [0, 1])
def test_dilations_give_receptive_fields_of_thesis(strided_conv):
    for field in (200, 273, 447, 765, 1039, 2275, 6115):
        dilations = dilations_for_field(field, strided_conv=strided_conv)
        actual = IsotopeNet(99, dilations=dilations, strided_conv=strided_conv).receptive_field
        assert actual == pytest.approx(field, rel=0.05)


@pytest.mark.parametrize(("preset", "expected"), [("isotopenet", 77), ("dilationnet1", 321), ("dilationnet2", 2641)])
def test_preset_has_documented_receptive_field(preset, expected):
    arguments = read_json(list_presets("msi_tumor_classification")[preset])["network_def"]
    network = IsotopeNet(99, **{key: arguments[key] for key in arguments.keys() & {"dilations", "strided_conv"}})
    assert network.receptive_field == expected


def test_layers_match_torch_operations():
    image, layer = torch.rand(2, 2, 50), _LocallyConnected(2, 50)
    kernel = torch.randn(1, 2, 5)
    layer.weight.data = kernel[0].T[..., None].repeat(1, 1, 50)
    torch.testing.assert_close(layer(image), torch.conv1d(image, kernel, padding=2))
    for width in (3, 11):
        expected = (torch.avg_pool1d(image, 2 * width, width) + 0.1).log()
        torch.testing.assert_close(LogPeaks(50, width)(image), expected)
