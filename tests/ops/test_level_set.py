import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_ext.metrics import overlap_scores
from monai_ext.networks import ActiveContourLayer
from monai_ext.ops import active_contour
from monai_ext.ops.level_set_kernels import compute_signed_distance

Y, X = torch.meshgrid(torch.arange(72.0), torch.arange(90.0), indexing="ij")


def compute_distance(x=45):
    return torch.hypot(Y - 36, X - x)[None, None]


def make_image(x=45, noise=0.15):
    """Make a disk on an intensity ramp as strong as its contrast, so that no global threshold segments it."""
    return (compute_distance(x) < 18) + X / 36 + noise * torch.randn(72, 90, generator=torch.Generator().manual_seed(0))


def make_probability(radius=15, x=47):
    return ((radius - compute_distance(x)) / 2).sigmoid()


def compute_dice(probability, x=45):
    return overlap_scores((probability > 0.5).numpy(), (compute_distance(x) < 18).numpy())["dice"]


@pytest.mark.parametrize("radius", [15, 21])
def test_contour_converges_to_edge_from_inside_and_outside(radius):
    assert compute_dice(make_probability(radius)) < 0.86
    assert compute_dice(active_contour(make_probability(radius), make_image())) > 0.98


@pytest.mark.parametrize("x", [45, 5])
def test_narrow_band_kernel_matches_differentiable_form(x):
    image = torch.cat([make_image(x), -make_image(x, 0.5)], dim=1)
    narrow_band, dense = (
        active_contour(make_probability(x=x + 2), image, differentiable=flag) for flag in (False, True)
    )
    torch.testing.assert_close(narrow_band, dense, atol=1e-4, rtol=0)  # the band is in float32


@pytest.mark.parametrize(("scale", "offset"), [(1e-5, 0), (4000, -1000), (-1, 0)])
def test_result_is_invariant_to_intensity_scale(scale, offset):
    expected = active_contour(make_probability(), make_image())
    torch.testing.assert_close(
        active_contour(make_probability(), make_image() * scale + offset), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("differentiable", [False, True])
def test_batch_items_are_independent_and_unchanged_without_contour(differentiable):
    probabilities = torch.cat([make_probability(), make_probability() * 0.49, torch.ones_like(make_probability())])
    result = active_contour(
        probabilities, torch.cat([make_image(), 1000 * make_image(), make_image()]), differentiable=differentiable
    )
    assert torch.equal(result[:1], active_contour(make_probability(), make_image(), differentiable=differentiable))
    assert torch.equal(result[1:], probabilities[1:])


def test_curvature_smooths_noisy_contour_on_constant_image():
    noisy_mask = (compute_distance() + 2 * torch.randn(72, 90, generator=torch.Generator().manual_seed(1)) < 18).float()
    result = active_contour(noisy_mask, torch.zeros_like(noisy_mask))
    assert ndimage.label(noisy_mask[0, 0])[1] > 10
    assert ndimage.label(result[0, 0] > 0.5)[1] == 1


def test_gradients_match_finite_differences():
    probability, image = (
        tensor[..., 30:40, 26:38].double().requires_grad_() for tensor in (make_probability(15.2), make_image())
    )
    layer = ActiveContourLayer(iterations=3, window=5, differentiable=True)
    assert torch.autograd.gradcheck(layer, (probability, image), fast_mode=True)
    assert torch.autograd.grad(layer(probability, image).sum(), image)[0].abs().sum() > 0


def test_signed_distance_matches_scipy():
    inside = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(50, 70)), 6) > 0
    expected = np.where(inside, ndimage.distance_transform_edt(inside), ndimage.distance_transform_edt(~inside))
    np.testing.assert_allclose(
        compute_signed_distance(inside, 6), np.where(inside, 1, -1) * (expected.clip(max=6) - 0.5)
    )


def test_layer_preserves_class_proportions_and_rejects_logits():
    result = ActiveContourLayer()(
        torch.cat([1 - make_probability(), 0.25 * make_probability(), 0.75 * make_probability()], dim=1), make_image()
    )
    torch.testing.assert_close(
        result[:, 2:], 0.75 * active_contour(make_probability(), make_image()), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(result.sum(1), torch.ones(1, 72, 90))
    with pytest.raises(ValueError, match="logits"):
        ActiveContourLayer()(15 - compute_distance(), make_image())


def test_strips_have_no_seams(monkeypatch):
    rng = np.random.default_rng(0)
    probability = torch.from_numpy(40 * ndimage.gaussian_filter(rng.normal(size=(100, 37)), 3)).sigmoid().float()
    inputs = probability[None, None], torch.from_numpy(rng.normal(size=(1, 2, 100, 37))).float()
    expected = active_contour(*inputs, iterations=3, window=5, differentiable=True)
    monkeypatch.setattr("monai_ext.ops.level_set.STRIP_PIXELS", 1)
    torch.testing.assert_close(active_contour(*inputs, iterations=3, window=5), expected, atol=1e-4, rtol=0)
