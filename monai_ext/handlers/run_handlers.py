"""The handlers that are common to the trainers of all bundles."""

from typing import Any

from monai_ext.engines import CaseEvaluator
from monai_ext.handlers.budget import TimeBudget, WarmupDecaySchedule
from monai_ext.handlers.losses import LossMonitor
from monai_ext.handlers.monitoring import ProgressReporter, TensorBoardLog
from monai_ext.handlers.run_writer import RunWriter
from monai_ext.handlers.seeding import EpochSeeder
from monai_ext.handlers.validation import PeriodicValidation

__all__ = ["RunHandlers"]


class RunHandlers:
    """Checkpointing, seeding, the time budget, the learning-rate schedule, validation and logging, in that order.

    List it first among a trainer's handlers, so that the others start from the restored state.

    Args:
        validator: see `PeriodicValidation`.
        val_interval: epochs between validations.
        seed: see `EpochSeeder`.
        minutes: see `TimeBudget`.
        started: see `TimeBudget`.
        writer_arguments: the arguments of `RunWriter`.
    """

    def __init__(
        self,
        validator: CaseEvaluator,
        val_interval: int = 1,
        seed: int = 0,
        minutes: float | None = None,
        started: float | None = None,
        **writer_arguments: Any,
    ) -> None:
        self.handlers: list[Any] = [
            RunWriter(**writer_arguments),
            EpochSeeder(seed),
            TimeBudget(minutes, started),
            WarmupDecaySchedule(writer_arguments["optimizers"]),
            LossMonitor(),
            PeriodicValidation(validator, val_interval, timed=minutes is not None),
            ProgressReporter("Training"),
            TensorBoardLog(writer_arguments["run_folder"].path),
        ]

    def attach(self, engine: Any) -> None:
        for handler in self.handlers:
            handler.attach(engine)
