import itertools

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from torch.nn import functional

from monai_ext.data import InputError
from monai_ext.inferers import VolumeInferer
from monai_ext.ops import SlabResampler

ONE_MM = [[0.9, 1, 1.1]] * 3


@pytest.fixture
def network():
    torch.manual_seed(0)
    return torch.nn.Conv3d(2, 3, 3, padding=1).requires_grad_(False)


def make_volume(*size, spacing=(1, 1, 1)):
    values = torch.randn(1, 2, *size, generator=torch.Generator().manual_seed(1))
    return MetaTensor(values, torch.diag(torch.tensor([*spacing, 1.0])))


def test_blending_matches_monai(network):
    image = make_volume(20, 16, 24)
    # MONAI clamps its Gaussian weights from below, so pass unclamped ones.
    gaussian = torch.exp(-0.5 * (torch.arange(8) - 3.5) ** 2)
    weights = torch.einsum("x,y,z->xyz", gaussian, gaussian, gaussian)
    expected = sliding_window_inference(image.as_tensor(), (8, 8, 8), 4, network, 0.5, roi_weight_map=weights)
    expected = expected.softmax(1)
    torch.testing.assert_close(VolumeInferer((8, 8, 8), overlap=0.5)(image, network).as_tensor(), expected)


@pytest.mark.parametrize("spacing", [(0.3, 1, 2.5), (3.2, 0.7, 1.05), (1.3, 2, 0.5)])
@pytest.mark.parametrize("overlap", [0, 0.25, 0.9])
def test_slab_streaming_equals_whole_volume_resampling(monkeypatch, spacing, overlap):
    monkeypatch.setattr("monai_ext.data.views.volumes.SLAB_VALUES", 2000)
    image, pointwise = make_volume(45, 7, 5, spacing=spacing), torch.nn.Conv3d(2, 3, 1).requires_grad_(False)
    size = [length if 0.9 < mm < 1.1 else round(length * mm) for length, mm in zip((45, 7, 5), spacing, strict=True)]
    probabilities = pointwise(SlabResampler((45, 7, 5), size)(image.as_tensor()[0])).softmax(0)
    expected = SlabResampler(size, (45, 7, 5))(probabilities)
    result = VolumeInferer((6, 8, 8), ONE_MM, overlap)(image, pointwise)
    torch.testing.assert_close(result[0].as_tensor(), expected)
    classes = VolumeInferer((6, 8, 8), ONE_MM, overlap, classes_only=True)(image, pointwise)
    assert classes.dtype == torch.uint8
    assert torch.equal(classes[0, 0], result[0].argmax(0))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_prediction_is_invariant_to_stored_orientation(network, order):
    image, inferer = make_volume(19, 9, 3, spacing=(0.8, 1, 2)), VolumeInferer((8, 8, 8), ONE_MM)
    expected = inferer(image, network)[0].numpy()
    file = nibabel.Nifti1Image(np.moveaxis(image[0].numpy(), 0, -1), image.affine.numpy())
    for signs in itertools.product((1, -1), repeat=3):
        orientation = np.column_stack([order, signs])
        reoriented = file.as_reoriented(orientation)
        stored = MetaTensor(
            np.moveaxis(reoriented.get_fdata(dtype=np.float32), -1, 0).copy(), torch.tensor(reoriented.affine)
        )
        result = inferer(stored[None], network)
        np.testing.assert_array_equal(result.affine, reoriented.affine)
        expected_reoriented = nibabel.apply_orientation(np.moveaxis(expected, 0, -1), orientation)
        np.testing.assert_allclose(np.moveaxis(result[0].numpy(), 0, -1), expected_reoriented, atol=1e-6)


def test_thin_volume_is_padded_and_mirroring_averages_all_flips(network):
    image = make_volume(8, 8, 3)
    padded = functional.pad(image.as_tensor(), (2, 3), value=-2)
    flipped_logits = [network(padded.flip(axes)).flip(axes) for axes in ((), (2,), (4,), (2, 4))]
    result = VolumeInferer((8, 8, 8), mirror_axes=(0, 2), fill=-2)(image, network)
    torch.testing.assert_close(result.as_tensor(), (sum(flipped_logits) / 4).softmax(1)[..., 2:5])


def test_large_probability_map_is_float16(monkeypatch, network):
    image, inferer = make_volume(20, 16, 24), VolumeInferer((8, 8, 8))
    expected = inferer(image, network)
    monkeypatch.setattr("monai_ext.inferers.segmentation.volume.MAX_FLOAT32_VALUES", 100)
    result = inferer(image, network)
    assert result.dtype == torch.float16
    np.testing.assert_allclose(result.float(), expected, atol=3e-3)


def test_volume_much_larger_than_training_volumes_is_rejected(network):
    inferer = VolumeInferer((8, 8, 8), trained_voxels=8**3)
    inferer(make_volume(12, 12, 12), network)
    with pytest.raises(InputError, match=r"9 times as large.*max_size_ratio=9"):
        inferer(make_volume(24, 24, 8), network)
    inferer = VolumeInferer((8, 8, 8), trained_voxels=8**3, max_size_ratio=9)
    assert inferer(make_volume(24, 24, 8), network).shape[2:] == (24, 24, 8)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_single_small_window_is_dispatched_to_onednn():
    network = torch.nn.Conv3d(2, 4, 3, padding=(1, 2, 3), dilation=(1, 2, 3), groups=2).requires_grad_(False)
    with torch.profiler.profile() as profile:
        result = VolumeInferer((8, 8, 8))(make_volume(8, 8, 8), network)
    assert "aten::mkldnn_convolution" in {event.name for event in profile.events()}
    torch.testing.assert_close(result.as_tensor(), network(make_volume(8, 8, 8).as_tensor()).softmax(1))


def test_implausible_spacing_and_2d_image_are_rejected(network):
    with pytest.raises(InputError, match="check the unit"):
        VolumeInferer((8, 8, 8), ONE_MM)(make_volume(8, 8, 8, spacing=(0.001,) * 3), network)
    with pytest.raises(InputError, match="requires a 3D volume"):
        VolumeInferer((8, 8, 8))(torch.zeros(1, 2, 8, 8), network)


@pytest.mark.parametrize("size", [(70, 9, 41), (33, 50, 20), (5, 6, 7)])
def test_large_windows_cover_the_volume_with_little_overlap(size):
    image, pointwise, shapes = make_volume(*size), torch.nn.Conv3d(2, 3, 1).requires_grad_(False), []
    pointwise.register_forward_pre_hook(lambda _, inputs: shapes.extend(window.shape[1:] for window in inputs[0]))
    result = VolumeInferer((4, 4, 4), overlap=0.1, window_voxels=8000)(image, pointwise)
    assert max(shape.numel() for shape in shapes) <= 8000
    assert sum(shape.numel() for shape in shapes) <= 1.4 * np.prod(size)
    torch.testing.assert_close(result.as_tensor(), pointwise(image.as_tensor()).softmax(1))


def test_large_windows_of_a_single_slice_patch_are_bounded(network):
    image = make_volume(30, 30, 2)
    assert VolumeInferer((16, 16, 1), window_voxels=600)(image, network).shape == (1, 3, 30, 30, 2)


def test_sparse_classes_equal_the_argmax_of_resampled_probabilities():
    image = make_volume(40, 30, 21, spacing=(0.4, 0.3, 1)) * 0 - 1
    image[0, 0, 9:17, 11:22, 4:9] = image[0, 1, 25:33, 20:, 12:14] = 2

    def network(windows):
        return functional.pad(windows, (0,) * 6 + (1, 0))

    classes = VolumeInferer((8, 8, 8), ONE_MM, classes_only=True)(image, network)
    assert classes.unique().tolist() == [0, 1, 2]
    assert torch.equal(classes[:, 0], VolumeInferer((8, 8, 8), ONE_MM)(image, network).argmax(1))


def test_mirror_pairs_make_the_prediction_symmetric(network):
    image, inferer = make_volume(8, 8, 8), VolumeInferer((8, 8, 8), mirror_pairs=[[1, 2]])
    expected = inferer(image, network).as_tensor().flip(2)[:, [0, 2, 1]]
    torch.testing.assert_close(inferer(image.flip(2), network).as_tensor(), expected)
