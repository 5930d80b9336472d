from types import SimpleNamespace

import numpy as np
import pytest
import torch

from monai_ext.data import InputError
from monai_ext.inferers.teeth.posing import AlignedJaw, predict_with_refinement
from monai_ext.networks import JawPoseNet
from monai_ext.ops import Cloud
from tests.networks.teeth.phantom_jaw import load_phantom


def test_border_refinement_matches_full_evaluation_with_fewer_queries():
    positions, query_counts = torch.rand(40_000, 2) * 12, []
    queries = Cloud.from_rows(torch.cat([positions, torch.tensor([0.0, 0, 0, 1, 0]).expand(len(positions), -1)], 1))

    def is_in_disk(cloud):
        query_counts.append(len(cloud))
        return (cloud.pos - torch.tensor([6, 6, 0])).norm(dim=1) < 4

    labels = predict_with_refinement(is_in_disk, queries, lambda rows: rows)
    assert sum(query_counts) < len(queries) / 4
    assert torch.equal(labels, is_in_disk(queries))


def test_upscaled_jaw_has_zero_fit():
    image = load_phantom()["image"]
    limit = 1.2 * image[:3].std()
    pose = SimpleNamespace(steps=2000, find=lambda cloud: (torch.eye(4), 1000 if cloud.pos.std() < limit else 500))
    pose.find_candidates = lambda cloud: ([torch.eye(4)], pose.find(cloud)[1])
    assert [AlignedJaw.from_image(factor * image, SimpleNamespace(pose=pose)).fit for factor in (1, 1.6)] == [1000, 0]
    untrained = SimpleNamespace(pose=JawPoseNet((8, 8)).eval())
    assert AlignedJaw.from_image(image, untrained).fit == np.inf


def build_patch_image(center_x):
    positions = torch.cartesian_prod(torch.arange(-5.0, 5) + center_x, torch.arange(-10.0, 10))
    return torch.cat([positions, torch.tensor([0.0, 0, 0, 1, 1]).expand(len(positions), -1)], 1).T


@pytest.mark.parametrize(
    ("center_x", "side", "expected_jaw"),
    [(-20, "right", "upper"), (-20, "left", "lower"), (20, "left", "upper"), (20, None, None), (0, "left", None)],
)
def test_side_determines_jaw_of_one_sided_scan(center_x, side, expected_jaw):
    assert AlignedJaw.from_image(build_patch_image(center_x), None, side=side).jaw == expected_jaw


def test_contradictory_jaw_and_side_are_rejected():
    with pytest.raises(InputError, match="jaw=lower contradicts side=right"):
        AlignedJaw.from_image(build_patch_image(-20), None, "lower", "right")


def test_side_selects_among_equally_likely_poses():
    def predict_upper_teeth(points):
        return torch.eye(32)[20, :, None].expand(1, -1, points.shape[2])

    poses = [torch.eye(4), torch.diag(torch.tensor([-1.0, -1, 1, 1]))]
    pose = SimpleNamespace(steps=2000, find_candidates=lambda _: (poses, 200))
    network = SimpleNamespace(pose=pose, backbone=SimpleNamespace(spacing=1.0), predict_teeth=predict_upper_teeth)
    image = build_patch_image(-20)
    assert AlignedJaw.from_image(image, network).confidence.ambiguous == ("side",)
    for side, expected_x in (("right", -20.5), ("left", 20.5)):
        jaw = AlignedJaw.from_image(image, network, side=side)
        assert (jaw.jaw, jaw.confidence.ambiguous) == ("upper", ())
        assert jaw.surface.pos[:, 0].mean() == pytest.approx(expected_x, abs=0.01)


def build_network(predict_probability):
    """Return a network with two poses that predicts an upper tooth with `predict_probability` of the mean x."""

    def predict_teeth(points):
        probability = predict_probability(float(points[0, 0].mean()))
        return probability * torch.eye(32)[20, :, None].expand(1, -1, points.shape[2])

    shifted = torch.eye(4)
    shifted[0, 3] = 20
    pose = SimpleNamespace(steps=2000, find_candidates=lambda _: ([torch.eye(4), shifted], 200))
    return SimpleNamespace(pose=pose, backbone=SimpleNamespace(spacing=1.0), predict_teeth=predict_teeth)


@pytest.mark.parametrize("side", ["left", "right"])
def test_side_is_ignored_if_a_two_sided_pose_is_best(side):
    network, image = build_network(lambda x: 1.0 if abs(x) < 8 else 0.5), build_patch_image(0)
    actual, expected = AlignedJaw.from_image(image, network, side=side), AlignedJaw.from_image(image, network)
    assert torch.equal(actual.pose, torch.eye(4))
    assert (actual.jaw, actual.confidence) == (None, expected.confidence)


@pytest.mark.parametrize(("side", "is_contradicted"), [("right", False), ("left", True)])
def test_side_that_excludes_the_best_pose_lowers_the_confidence(side, is_contradicted):
    network = build_network(lambda x: 1.0 if x < -8 else 0.5)
    confidence = AlignedJaw.from_image(build_patch_image(-20), network, side=side).confidence
    assert (confidence.contradicts_settings, confidence.both < 0.2) == (is_contradicted, is_contradicted)
