import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from nibabel.affines import apply_affine
from scipy.spatial.transform import Rotation
from torch.nn import functional

from monai_ext.data import InputError
from monai_ext.inferers import MultiSliceInferer, NeedleInferer, TriplanarInferer
from monai_ext.inferers.needle import triplanar
from monai_ext.networks import MultiSliceFCN, TriplanarCNN
from monai_ext.ops import Needle, orthogonal_planes
from monai_ext.transforms import FitNeedle

SMALL = {"filters": [4, 4, 4, 4], "dense": [8, 8]}
LAYOUTS = {
    "default": SMALL,
    "paper": SMALL | {"pooling": [[1, 1], [1, 1], [1, 1], [7, 6]], "dropout": 0.5, "normalized": False},
    "any task": SMALL
    | {"pooling": [[1, 1], [1, 1], [3, 2], [3, 2]], "shared": False, "in_channels": 2, "out_channels": 3},
}


def predict_patchwise(volume, network, fill):
    centers = torch.ones(volume.shape[1:]).nonzero()
    with torch.no_grad():
        return network(orthogonal_planes(volume, centers, fill=fill)).T.reshape(-1, *volume.shape[1:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dense_inference_matches_patchwise_inference(layout, monkeypatch):
    monkeypatch.setattr(triplanar, "BLOCK_SIZE", 6)
    monkeypatch.setattr(triplanar, "BATCH_PIXELS", 1500)
    network = TriplanarCNN(**LAYOUTS[layout]).eval()
    for weight in network.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    volume = torch.randn(network.in_channels, 5, 9, 7)
    dense = TriplanarInferer(fill=-1.5)(volume[None], network)[0]
    torch.testing.assert_close(dense, predict_patchwise(volume, network, -1.5), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("layout", "step", "max_patches"), [("default", 2, 0), ("paper", 3, 10**6), ("any task", 4, 0)]
)
def test_coarse_to_fine_is_exact_near_candidates_and_background_elsewhere(layout, step, max_patches, monkeypatch):
    monkeypatch.setattr(triplanar, "MAX_PATCHES", max_patches)
    network = TriplanarCNN(**LAYOUTS[layout]).eval()
    volume = torch.randn(1, network.in_channels, 13, 18, 11)
    exact = TriplanarInferer()(volume, network)
    lattice = 1 - exact.softmax(1)[:, :1, ::step, ::step, ::step]
    threshold = float(lattice.flatten().topk(4).values[2:].mean())
    candidates = torch.zeros(1, 1, 13, 18, 11)
    candidates[..., ::step, ::step, ::step] = lattice > threshold
    near = functional.max_pool3d(candidates, 2 * step - 1, 1, step - 1)[0, 0] > 0
    result = TriplanarInferer(step, threshold)(volume, network)
    torch.testing.assert_close(result[0][:, near], exact[0][:, near], atol=1e-4, rtol=1e-4)
    assert (result.softmax(1)[0, 0][~near] > 0.9999).all()


def test_voxel_mask_does_not_change_requested_logits():
    network, volume = TriplanarCNN(**SMALL).eval(), torch.randn(1, 1, 24, 40, 22)
    requested = torch.zeros(24, 40, 22, dtype=torch.bool)
    requested[2:5, 30:, 3:9] = requested[20, 1, 21] = True
    full_logits, masked_logits = (
        TriplanarInferer()(volume, network)[0],
        TriplanarInferer()(volume, network, requested)[0],
    )
    torch.testing.assert_close(masked_logits[:, requested], full_logits[:, requested], atol=1e-4, rtol=1e-4)
    assert not masked_logits.argmax(0)[~requested].any()


def test_slice_directions_are_combined_by_geometric_mean():
    network, volume = MultiSliceFCN(5).eval(), torch.randn(6, 9, 7)
    views = []
    for axis in (1, 2):
        padded = functional.pad(volume.movedim(axis, 0), [0, 0, 0, 0, 4, 4], value=-1.0)
        stacks = torch.stack([padded[index : index + 9 : 2] for index in range(volume.shape[axis])])
        views.append(network(stacks).softmax(1).transpose(0, 1).movedim(1, axis + 1))
    product = (views[0] * views[1]).sqrt()
    result = MultiSliceInferer(5, 2, (1, 2), fill=-1.0)(volume[None, None], network)[0].softmax(0)
    torch.testing.assert_close(result, product / product.sum(0))


class ThresholdInferer:
    """A test double for a dense inferer and its network, so that only the geometry is tested."""

    def __init__(self):
        self.call_count = 0

    def __call__(self, volume, network, requested):
        self.call_count += 1
        return torch.cat([torch.zeros_like(volume), 10 * (volume - 0.7)], 1)


def create_frames(needles, shape, affine):
    points = apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    frames = [1 + (1 + n.depth(points) / 0.5).clip(0, 2) if n else np.ones(shape) for n in needles]
    return MetaTensor(torch.tensor(np.array(frames), dtype=torch.float32), torch.tensor(affine))


@pytest.mark.parametrize(
    ("sizes", "beam_axis"), [((0.5, 0.5, 0.5), None), ((0.25, 0.3, 0.4), 1), ((0.9, 0.4, -0.7), 2)]
)
def test_needle_is_detected_in_world_mm_on_any_grid(sizes, beam_axis):
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = Rotation.random(rng=1).as_matrix() * sizes, (40, -70, 5)
    shape = np.rint(np.array([24, 18, 20]) / np.abs(sizes)).astype(int)
    needle = Needle(*apply_affine(affine, np.array([[0, 0.2, 0.3], [0.7, 0.6, 0.7]]) * shape), 1.47)
    image, fit = create_frames([needle], shape, affine), FitNeedle(beam_axis=beam_axis)
    fit(NeedleInferer(ThresholdInferer(), beam_axis=beam_axis)(image[None], None)[0], image)
    assert np.linalg.norm(fit.needles[0].tip - needle.tip) < 0.7
    assert needle.locate(fit.needles[0].tip)[1] < 0.15


def test_sequence_is_searched_only_when_tracking_fails():
    moving = [Needle(np.array([0.0, 5, 5]), np.array([x, 6, 6]), 1.47) for x in (10, 13, 16)]
    needles = [*moving, Needle(np.array([12.0, 0, 16]), np.array([14.0, 13, 16]), 1.47), None]
    image, search, fit = (
        create_frames(needles, (48, 40, 40), np.diag([0.5, 0.5, 0.5, 1])),
        ThresholdInferer(),
        FitNeedle(),
    )
    fit(NeedleInferer(ThresholdInferer(), search)(image[None], None)[0], image)
    assert search.call_count == 3
    np.testing.assert_allclose([actual.tip for actual in fit.needles[:4]], [n.tip for n in needles[:4]], atol=0.5)
    assert fit.needles[4] is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("network", "inferer"),
    [
        (TriplanarCNN, TriplanarInferer()),
        (TriplanarCNN, TriplanarInferer(2, 0.0)),
        (MultiSliceFCN, MultiSliceInferer()),
        (MultiSliceFCN, NeedleInferer(MultiSliceInferer(), candidates=0)),
        (MultiSliceFCN, NeedleInferer(ThresholdInferer())),
    ],
)
def test_gpu_matches_cpu(network, inferer):
    needle, network = Needle(np.array([0.0, 5, 5]), np.array([9.0, 6, 6]), 1.47), network().eval()
    volume = create_frames([needle], (24, 20, 22), np.diag([0.5, 0.5, 0.5, 1]))[None]
    expected, result = inferer(volume, network), inferer(volume.cuda(), network.cuda())
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), expected, atol=0.05, rtol=0.05)


def test_inferer_and_transform_reject_unknown_axis_model():
    with pytest.raises(InputError, match=r"axis must be one of .*'cubic'"):
        NeedleInferer(ThresholdInferer(), axis="cubic")
    with pytest.raises(InputError, match=r"axis must be one of .*'cubic'"):
        FitNeedle(axis="cubic")


def create_scene(needles, shape, affine):
    return create_frames(needles, shape, affine).amax(0, keepdim=True)


def test_template_of_nine_needles_is_detected_up_to_max_needles():
    positions = [(y, z) for y in (3, 8, 13) for z in (3, 8, 13)]
    needles = [Needle(np.array([0.0, y, z]), np.array([9 + y / 4, y, z + 0.5]), 1.47) for y, z in positions]
    image = create_scene(needles, (36, 34, 34), np.diag([0.5, 0.5, 0.5, 1]))
    probabilities, fit = (
        NeedleInferer(ThresholdInferer(), max_needles=32)(image[None], None)[0],
        FitNeedle(max_needles=32),
    )
    fit(probabilities, image)
    tips = sorted((needle.tip for needle in fit.all_needles[0]), key=lambda tip: tuple(np.rint(tip[1:] / 5)))
    np.testing.assert_allclose(tips, [needle.tip for needle in needles], atol=0.6)
    fit.max_needles = 2
    fit(probabilities, image)
    assert len(fit.all_needles[0]) == 2


def test_needle_inserted_between_searches_is_reported_from_its_first_frame():
    first, second = (Needle(np.array([0.0, y, 4]), np.array([9.0, y, 5]), 1.47) for y in (3, 9))
    scenes = [[first], [first], [first, second], [first, second]]
    image = torch.cat([create_scene(needles, (28, 24, 18), np.diag([0.5, 0.5, 0.5, 1])) for needles in scenes])
    search, fit = ThresholdInferer(), FitNeedle(max_needles=4)
    fit(NeedleInferer(ThresholdInferer(), search, max_needles=4)(image[None], None)[0], image)
    assert [len(needles) for needles in fit.all_needles] == [1, 1, 2, 2]
    assert search.call_count == 2
