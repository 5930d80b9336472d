"""Our handlers, networks and losses in MONAI's SupervisedTrainer, without a bundle."""

import logging

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.transforms import Compose
from torch.utils.data import WeightedRandomSampler

from monai_ext import handlers
from monai_ext.engines import CaseEvaluator, ConvMuon
from monai_ext.losses import LesionDiceLoss, MultiLevelLoss, dice_error
from monai_ext.metrics import LesionScoring
from monai_ext.networks import DilatedDenseUNet, DilatedDenseVNet
from monai_ext.transforms import MostLikelyClassd

COMPONENTS = {
    2: lambda: (DilatedDenseUNet(2, 1, 2, channels=[8, 8], dense_layers=[0, 1], stem_stride=1), LesionDiceLoss()),
    3: lambda: (
        DilatedDenseVNet(1, 2, strides=[2, 2], channels=[8, 8, 8], dilations=[]),
        MultiLevelLoss(DiceCELoss(to_onehot_y=True, softmax=True)),
    ),
}


@pytest.mark.parametrize(("spatial_dims", "decollate"), [(2, True), (2, False), (3, False)])
def test_handlers_run_in_plain_supervised_trainer(spatial_dims, decollate, tmp_path, caplog):
    network, loss = COMPONENTS[spatial_dims]()
    images = torch.randn(8, 1, *[8] * spatial_dims)
    items = [{"image": image, "label": (image > 0.5).float(), "index": index} for index, image in enumerate(images)]
    sampler, optimizer = WeightedRandomSampler(torch.ones(8), 20), ConvMuon(network.parameters(), 0.05)
    train_handlers = [
        handlers.EpochSeeder(0),
        handlers.WarmupDecaySchedule(optimizer, warmup=0.25),
        handlers.LossMonitor(),
        handlers.HardExampleMining(sampler, dice_error),
        handlers.ProgressReporter("Training"),
        handlers.TensorBoardLog(tmp_path),
    ]
    loader = DataLoader(Dataset(items), sampler=sampler, batch_size=2)
    trainer = SupervisedTrainer(
        "cpu", 4, loader, network, optimizer, loss, train_handlers=train_handlers, decollate=decollate
    )
    rates, losses = [], []
    trainer.on(Events.ITERATION_COMPLETED)(lambda: rates.append(optimizer.param_groups[0]["lr"]))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: losses.append(trainer.state.metrics["loss"]))
    with caplog.at_level(logging.INFO, "monai_ext"):
        trainer.run()
    assert rates == pytest.approx([0.05 * min((step + 0.5) / 10, (39.5 - step) / 30) for step in range(40)])
    assert losses[-1] < 0.6 * losses[0]
    assert sampler.weights.unique().numel() == 2
    assert "step 40" in caplog.text
    assert list((tmp_path / "logs").glob("events.*"))


def test_validation_scores_match_monai_dice():
    network, loss = COMPONENTS[2]()
    images = torch.randn(4, 1, 8, 8)
    items = [
        {"image": image, "label": (image > 0.5).long(), "name": str(index), "patient": str(index)}
        for index, image in enumerate(images)
    ]
    validator = CaseEvaluator(
        "cpu",
        Dataset(items, Compose()),
        network,
        postprocessing=MostLikelyClassd("pred"),
        val_handlers=[handlers.CaseScores(LesionScoring(["background", "lesion"], quick=True))],
    )
    train_handlers = [handlers.TimeBudget(), handlers.PeriodicValidation(validator, interval=30)]
    loader, optimizer = DataLoader(Dataset(items), batch_size=4), ConvMuon(network.parameters(), 0.05)
    trainer = SupervisedTrainer("cpu", 30, loader, network, optimizer, loss, train_handlers=train_handlers)
    trainer.run()
    with torch.no_grad():
        expected = compute_dice(network.eval()(images).argmax(1, keepdim=True), images > 0.5).mean().item()
    assert expected > 0.5
    assert trainer.state.metrics["val_dice"] == pytest.approx(expected)
