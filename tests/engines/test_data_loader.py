import os

import pytest
import torch
from ignite.engine import Engine
from monai.data import Dataset
from monai.transforms import Compose, RandShiftIntensity
from torch.utils.data import WeightedRandomSampler

from monai_ext.engines import create_training_loader
from monai_ext.handlers import EpochSeeder


def draw_epochs(first_epoch, last_epoch, **options):
    """Each sample is its index plus a random shift of less than 0.5."""
    dataset = Dataset(list(torch.arange(8.0)[:, None]), Compose([RandShiftIntensity(0.5, prob=1)]))
    sampler, batches = WeightedRandomSampler(torch.ones(8), 12), []
    engine = Engine(lambda engine, batch: batches.append(batch))
    engine.data_loader = create_training_loader(dataset, sampler, 2, **options)
    EpochSeeder(0).attach(engine)
    engine.load_state_dict({"epoch": first_epoch - 1, "max_epochs": last_epoch, "epoch_length": 6})
    engine.run(engine.data_loader)
    return engine.data_loader, torch.stack([torch.as_tensor(batch.tolist()) for batch in batches]).reshape(-1, 12)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("options", [{"num_workers": 2}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)])
def test_workers_draw_new_numbers_and_repeat_them_after_a_resume(options):
    loader, uninterrupted = draw_epochs(1, 3, **options)
    assert loader.num_workers > 0
    assert (uninterrupted - uninterrupted.round()).unique().numel() == 36
    torch.testing.assert_close(draw_epochs(3, 3, **options)[1], uninterrupted[2:], rtol=0, atol=0)


def test_automatic_worker_count_is_zero_on_a_cpu():
    assert create_training_loader([0], [0], 1).num_workers == 0


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="the default has workers on Linux only")
@pytest.mark.parametrize(("core_count", "process_count", "expected"), [(1, 1, 0), (8, 1, 7), (64, 1, 12), (16, 4, 3)])
def test_gpu_training_takes_the_spare_cores(monkeypatch, core_count, process_count, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(process_count))
    loader = create_training_loader([0], [0], 1, "cuda")
    assert (loader.num_workers, loader.pin_memory) == (expected, True)
