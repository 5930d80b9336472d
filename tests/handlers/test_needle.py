from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events

from monai_ext.data import NeedleSiteDataset
from monai_ext.handlers import FalsePositiveHarvester, NeedleCalibrator, WarmupDecaySchedule
from monai_ext.handlers.needle.calibration import fit_confidence_offset
from monai_ext.inferers import NeedleInferer
from monai_ext.ops import Needle
from monai_ext.transforms import LoadNeedleCase

AFFINE, SHAPE = np.diag([0.5, 0.5, 0.5, 1]), (32, 32, 20)
LABELED, UNLABELED = (Needle(np.array([0.0, y, 5]), np.array([x, y, 5]), 1.47) for x, y in ((12, 4), (4, 12)))


def threshold_volume(volume, network, requested):
    return torch.cat([torch.zeros_like(volume), 10 * (volume - 0.7)], 1)


@pytest.fixture
def case(tmp_path):
    mask = LABELED.mask(SHAPE, AFFINE)
    image = np.random.default_rng(0).uniform(9, 11, SHAPE) + 40 * mask + 30 * UNLABELED.mask(SHAPE, AFFINE)
    image[-1] = 0
    for name, voxels in {"image": image, "label": mask}.items():
        nibabel.Nifti1Image(voxels, AFFINE).to_filename(tmp_path / f"{name}.nii")
    return {name: tmp_path / f"{name}.nii" for name in ("image", "label")}


def test_update_phase_trains_on_false_positives_at_its_learning_rate(case):
    def get_center(item):
        return {"voxel": item["voxel"].copy(), "at_site": np.ones(1, bool)}

    dataset, network = (
        NeedleSiteDataset([case], LoadNeedleCase(), get_center, harvested_fraction=0.2),
        torch.nn.Linear(1, 1),
    )
    engine, history = Engine(lambda *_: None), []
    engine.optimizer = torch.optim.RMSprop(network.parameters(), 1e-4)
    WarmupDecaySchedule(engine.optimizer).attach(engine)
    FalsePositiveHarvester(dataset, network, threshold_volume, [0.5], learning_rate=1e-5).attach(engine)

    @engine.on(Events.ITERATION_COMPLETED)
    def record_step():
        voxel = dataset[len(dataset) - len(dataset.harvested)]["voxel"].numpy()
        history.append(SimpleNamespace(rate=engine.optimizer.param_groups[0]["lr"], depth=UNLABELED.depth(0.5 * voxel)))

    engine.run(range(4))
    assert (
        [step.rate == 1e-5 for step in history] == [step.depth >= 0 for step in history] == [False, False, True, True]
    )
    assert LABELED.depth(0.5 * dataset.harvested[:, 1:].numpy()).max() < -1
    assert dataset.weights[-len(dataset.harvested) :].sum() == pytest.approx(0.2 * dataset.weights.sum())
    assert network.training


def test_calibration_ignores_labeled_needles(case, tmp_path):
    cases, network = [case, {"image": case["image"]}], torch.nn.Linear(1, 1)
    calibrator = NeedleCalibrator(cases, LoadNeedleCase(), network, NeedleInferer(threshold_volume), tmp_path, {})
    (with_mask, without_mask), true_confidences = calibrator.measure_confidences(network)
    assert true_confidences == [without_mask]
    assert 0.5 < with_mask < 0.99 < without_mask


def test_confidence_offset_rejects_98_percent_of_false_candidates():
    confidences = np.linspace(0.01, 0.9, 100)
    odds = confidences / (1 - confidences) * np.exp(fit_confidence_offset(confidences.tolist()) + 0.5)
    assert (odds > 1.001).sum() == 2
