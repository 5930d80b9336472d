"""Each network learns one small phantom, and its inferer then labels that phantom at another density."""

import copy

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader
from monai.engines import SupervisedTrainer
from monai.handlers import from_engine

from monai_ext.engines import ConvMuon, JawPrepareBatch, collate_jaws
from monai_ext.inferers import FoveatedInferer, MaskMCNetInferer
from monai_ext.losses import FoveatedLoss, MaskMCNetLoss
from monai_ext.networks import MaskMCNet, PointCNN, PointNet, ToothSegmenter
from monai_ext.ops import Cloud
from monai_ext.transforms import AlignJawd, RandJawCropd
from tests.networks.teeth.phantom_jaw import SPACING, align_image, compute_scores, load_phantom

FOVEA = {"points": 700, "sigma": 20.0, "floor": 0.3}


def build_small_backbone(**options):
    return PointCNN(SPACING, (16, 24, 24), 24, blocks=(0, 0, 1), neighbours=8, **options)


@pytest.fixture(scope="module")
def aligned_jaw():
    return AlignJawd()(load_phantom())


def train_network(network, loss, crop, jaw, steps, learning_rate=0.03):
    optimizer, losses = ConvMuon(network.parameters()), []
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * (1 - step / steps)
        points, batch, *_ = JawPrepareBatch()(collate_jaws([crop(jaw)]), "cpu")
        optimizer.zero_grad()
        (value := loss(network(points, batch), batch)).backward()
        unused = [name for name, weight in network.named_parameters() if weight.grad is None]
        assert all(name.startswith("pose.") for name in unused)
        optimizer.step()
        losses.append(value.item())
    return losses


@pytest.fixture(scope="module")
def detector(aligned_jaw):
    torch.manual_seed(0)
    network = MaskMCNet(build_small_backbone(), {"channels": 8, "hidden": 32, "grid_step": 3.0}, grid_level=0)
    train_network(network, MaskMCNetLoss(), RandJawCropd((8, 20), 700, views=0).set_random_state(0), aligned_jaw, 50)
    return network


@pytest.fixture(scope="module")
def segmenter(aligned_jaw):
    torch.manual_seed(0)
    network = ToothSegmenter(build_small_backbone())
    crop = RandJawCropd((16, 16), 700, 1.0, 0, {"spacing": SPACING, "weighted_loss": True, **FOVEA}).set_random_state(0)
    train_network(network, FoveatedLoss(0.02), crop, aligned_jaw, 70)
    return network


PAPER_PROPOSER = {"channels": 8, "hidden": 16, "grid_step": 4.0, "neighbours": None, "grid_layers": 1}


@pytest.mark.parametrize(
    ("options", "spacing", "has_faces"),
    [({}, 0.4, True), ({}, 0.8, False), ({"patches": 3, "mirror": False, "skip_sure": False}, 0.8, True)],
)
def test_mask_mcnet_detects_and_numbers_teeth(detector, options, spacing, has_faces):
    scores = compute_scores(detector, MaskMCNetInferer(find_pose=False, **options), load_phantom(spacing, has_faces))
    assert scores["tooth_iou"] > 0.7
    assert scores["identification"] > 0.85


def test_inferer_ignores_normal_sign_and_accepts_jaw_override(detector):
    image = align_image(load_phantom())
    inverted = image * torch.tensor([1, 1, 1, -1, -1, -1, 1])[:, None]
    expected, actual = MaskMCNetInferer(find_pose=False)(torch.cat([image, inverted]), detector.eval())
    np.testing.assert_array_equal(expected.labels, actual.labels)
    overridden = MaskMCNetInferer("lower", find_pose=False)(image, detector)[0]
    assert set(overridden.labels // 10) == {0, 3, 4}
    assert (expected.contradicts_settings, overridden.contradicts_settings) == (False, True)
    assert max(overridden.number_confidence.values()) < 0.5


def test_foveated_inferer_labels_whole_jaw(segmenter):
    scores = compute_scores(segmenter, FoveatedInferer(find_pose=False, **FOVEA), load_phantom(0.5))
    assert scores["gingiva_accuracy"] > 0.9
    assert scores["miou"] > 0.45
    assert (
        compute_scores(segmenter, FoveatedInferer(find_pose=False), load_phantom(0.5))["gingiva_accuracy"] > 0.85
    )  # one pass


def test_foveated_inferer_reports_a_contradicted_jaw(segmenter):
    image = align_image(load_phantom())
    upper, lower = (FoveatedInferer(find_pose=False, jaw=jaw)(image, segmenter.eval()) for jaw in ("upper", "lower"))
    assert lower[0, -1, 0] < 0.5 < 0.9 < upper[0, -1, 0]


def test_adversarial_gradients_reach_only_one_network_each(segmenter, aligned_jaw):
    network = copy.deepcopy(segmenter).train()
    points, batch, *_ = JawPrepareBatch()(collate_jaws([RandJawCropd(views=0).set_random_state(0)(aligned_jaw)]), "cpu")
    outputs, weights = network(points, batch), (network.head[1].weight, network.discriminator.judge[2].weight)
    assert outputs["real_logits"] > outputs["fake_logits"]  # the discriminator separates real from predicted labels
    for logit_name, expected_gradients in {"generator_logits": [True, False], "fake_logits": [False, True]}.items():
        gradients = torch.autograd.grad(outputs[logit_name].sum(), weights, allow_unused=True, retain_graph=True)
        assert [gradient is not None for gradient in gradients] == expected_gradients


@pytest.mark.parametrize(
    "build_network",
    [
        lambda: MaskMCNet(
            build_small_backbone(rows=None, geometry="covariance"), PAPER_PROPOSER, 1, 3, point_hints=False
        ),
        lambda: MaskMCNet(
            PointNet(SPACING, (16, 16), 16, "none"),
            {"channels": 8, "hidden": 16, "coupling": "max_pool"},
            point_hints=False,
        ),
    ],
    ids=["paper layers", "PointNet and max-pool"],
)
def test_alternative_architectures_overfit_one_crop(build_network, aligned_jaw):
    torch.manual_seed(0)
    network, item = build_network(), RandJawCropd((3, 3), 300, views=0, augment=False).set_random_state(0)(aligned_jaw)
    losses = train_network(network, MaskMCNetLoss((1, 1, 1), True), lambda _: item, aligned_jaw, 25, 0.02)
    assert np.mean(losses[-3:]) < 0.7 * np.mean(losses[:2])
    crop = torch.cat([item["image"], item["queries"].T * torch.tensor([1, 1, 1, 1, 1, 1, 0])[:, None]], 1)
    inferer = MaskMCNetInferer(find_pose=False, mirror=False, min_iou=(0.15, 0.15), cluster_mm=2)
    prediction = inferer(crop[None], network.eval())[0]
    is_predicted, is_tooth = prediction.labels > 0, item["label"].numpy() > 0
    assert is_predicted[is_tooth].mean() > 0.05 + 3 * is_predicted[~is_tooth].mean()


def test_certainty_is_higher_on_crowns(detector, segmenter):
    item = load_phantom()
    surface = Cloud.from_rows(align_image(item)[0].T)
    surface = surface[surface.area > 0].resampled(SPACING)
    for network in (detector, segmenter):
        certainty, height = network.eval().certainty(surface.rows().T[None])[0], surface.pos[:, 2]
        assert certainty[height > height.quantile(0.9)].mean() > 3 * certainty[height < height.quantile(0.3)].mean()


@pytest.mark.parametrize(
    ("build_network", "loss"),
    [
        (lambda: MaskMCNet(build_small_backbone(), {"channels": 8, "hidden": 16}), MaskMCNetLoss()),
        (lambda: ToothSegmenter(build_small_backbone()), FoveatedLoss(0.02)),
    ],
    ids=["MaskMCNet", "ToothSegmenter"],
)
def test_network_trains_in_plain_supervised_trainer(build_network, loss, aligned_jaw):
    torch.manual_seed(0)
    network, crop, losses = build_network(), RandJawCropd((3, 3), 300, views=1).set_random_state(0), []
    loader = DataLoader([crop(aligned_jaw), crop(aligned_jaw)], batch_size=2, collate_fn=collate_jaws)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    trainer = SupervisedTrainer("cpu", 8, loader, network, optimizer, loss, prepare_batch=JawPrepareBatch())
    get_loss = from_engine(["loss"], first=True)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(get_loss(trainer.state.output)))
    trainer.run()
    assert network.pose.steps == 8
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.gpu
def test_gpu_matches_cpu(detector, segmenter):
    item = load_phantom()
    for network, inferer in ((detector, MaskMCNetInferer), (segmenter, FoveatedInferer)):
        on_gpu = copy.deepcopy(network).eval().cuda()
        expected = compute_scores(network, inferer(find_pose=False), item)
        assert compute_scores(on_gpu, inferer(find_pose=False), item, "cuda") == pytest.approx(expected, abs=0.02)
        assert len(inferer()(item["image"][None].cuda(), on_gpu)) == 1
        views = torch.rand(2, 3, 64, 64)
        torch.testing.assert_close(on_gpu.pose(views.cuda()).cpu(), network.pose(views), atol=0.1, rtol=0.02)
