import pytest
import torch

from monai_ext.networks import TissueClassifier

TABLE_3_1 = {"encoder": ((16, 32), (64,), (128, 256)), "decoder": ((128,), (32,)), "shrink": 1, "ordered": False}
PUBLISHED_DCGMM = TABLE_3_1 | {
    "encoder": ((32, 64), (64, 128), (128,)),
    "decoder": ((128,), (64,)),
    "pointwise": (32,),
    "batch_norm": False,
}
parametrize_presets = pytest.mark.parametrize(
    "arguments", [{}, TABLE_3_1, PUBLISHED_DCGMM], ids=["default", "gan", "dcgmm"]
)


@parametrize_presets
@pytest.mark.parametrize("size", [(1, 1), (13, 30)])
def test_output_is_probabilities_for_any_size(arguments, size):
    classes = TissueClassifier(**arguments).eval()(torch.randn(2, 1, *size))
    torch.testing.assert_close(classes.sum(1), torch.ones(2, *size))


@parametrize_presets
def test_receptive_field_is_within_margin(arguments):
    network = TissueClassifier(**arguments).eval()
    gray, start = 100 * torch.randn(1, 1, 8, 120), 48
    cropped_output = network(gray[..., start - network.margin : start + 8 + network.margin])
    torch.testing.assert_close(
        cropped_output[..., network.margin : -network.margin], network(gray)[..., start : start + 8]
    )


def test_ordered_classes_are_sorted_at_initialization():
    ramp = torch.linspace(3, -3, 64).expand(1, 1, 8, 64)
    assert TissueClassifier(4).eval()(ramp).argmax(1)[0, 4].unique_consecutive().tolist() == [0, 1, 2, 3]


def test_decoder_deeper_than_encoder_is_rejected():
    with pytest.raises(ValueError, match="fewer decoder than encoder"):
        TissueClassifier(encoder=((4,),), decoder=((4,),))
