from types import SimpleNamespace

import pytest
import torch

from monai_ext.data.views.teeth import compute_label_alignment, sample_jaw
from monai_ext.engines import ConvMuon
from monai_ext.losses.teeth import compute_pose_loss
from monai_ext.networks import JawPoseNet
from monai_ext.ops.points.rigid import transform_points
from monai_ext.ops.teeth.top_view import render_top_view
from monai_ext.transforms import AlignJawd, RandJawCropd
from tests.networks.teeth.phantom_jaw import load_phantom


@pytest.fixture(scope="module")
def aligned_jaw():
    return AlignJawd()(load_phantom())


def test_pose_network_overfits_two_views(aligned_jaw):
    network, item = JawPoseNet((8, 8, 8, 8)), RandJawCropd(views=2).set_random_state(0)(aligned_jaw)
    optimizer, losses = ConvMuon(network.parameters(), 0.02), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(compute_pose_loss(network(item["views"]), SimpleNamespace(**item)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.4 * losses[0]


def test_pose_search_recovers_frame_from_exact_predictions(monkeypatch):
    item, targets = load_phantom(), []
    surface, expected_pose = sample_jaw(item["mesh"], 0.7)[0], compute_label_alignment(item["mesh"], item["label"])[1]
    positions = transform_points(surface.pooled(0.7)[0].pos, expected_pose)

    def render_and_record_target(points):
        image, visible_indices = render_top_view(points)
        targets.append(
            torch.cat([positions[visible_indices][None, ..., 2] + 2, positions[visible_indices].permute(2, 0, 1)])
        )
        return image, visible_indices

    network = JawPoseNet()
    monkeypatch.setattr("monai_ext.networks.teeth.pose.render_top_view", render_and_record_target)
    monkeypatch.setattr(network, "forward", lambda views: torch.stack(targets[-len(views) :]))
    torch.testing.assert_close(network.find(surface)[0], expected_pose, atol=1e-3, rtol=0)


def test_scoring_function_selects_pose_when_fit_is_low():
    item, scored_poses = load_phantom(), []
    surface = sample_jaw(item["mesh"], 0.7)[0]
    chosen = JawPoseNet((8, 8)).eval().find(surface, lambda pose: scored_poses.append(pose) or len(scored_poses))[0]
    assert len(scored_poses) > 1
    assert torch.equal(chosen, scored_poses[-1])
