"""Make training randomness a function of the seed and the epoch."""

from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.data.utils import set_rnd

from monai_ext.utils.distributed import get_process_rank

__all__ = ["EpochSeeder"]


class EpochSeeder:
    """Reseed torch and the training transforms each epoch, so that a resumed run matches an uninterrupted one."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self)

    def __call__(self, engine: Any) -> None:
        seed = int(np.random.SeedSequence([self.seed, engine.state.epoch, get_process_rank()]).generate_state(1)[0])
        torch.manual_seed(seed)
        set_rnd(engine.data_loader.dataset, seed)
