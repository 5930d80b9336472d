"""Handlers for the training time budget and the learning-rate schedule."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from ignite.engine import Events
from monai.utils import ensure_tuple
from torch.optim import Optimizer

from monai_ext.engines.training_state import get_training_state, keep_across_restarts
from monai_ext.utils.distributed import gather_lists, get_process_count
from monai_ext.utils.time_budget import check_minutes

__all__ = ["TimeBudget", "WarmupDecaySchedule"]

# The estimated cost of the final validation and the report: this many validations, plus a constant.
REPORT_VALIDATIONS = 5
REPORT_SECONDS = 3
MAX_REPORT_FRACTION = 0.25


class TimeBudget:
    """Keep ``engine.state.progress`` between 0 and 1, and end training when the time budget is exhausted.

    Time is reserved for the final report. ``engine.state.seconds`` is the elapsed time, including the time before a
    resume.

    Args:
        minutes: the wall-clock budget. With None, the trainer's ``max_epochs`` sets the length.
        started: the `time.monotonic` at which the run began, so that reading the data counts. By default, now.
    """

    def __init__(self, minutes: float | None = None, started: float | None = None) -> None:
        check_minutes(minutes)
        self.minutes = minutes
        self._start_time = self._last_update_time = time.monotonic() if started is None else started
        self._previous_seconds = self._training_seconds = self._exhausted_minutes = 0.0

    @property
    def seconds(self) -> float:
        """The elapsed time, including the time before a resume."""
        return self._previous_seconds + time.monotonic() - self._start_time

    def attach(self, engine: Any) -> None:
        keep_across_restarts(engine, "budget", self)
        engine.add_event_handler(Events.STARTED, self._start_timer)
        engine.add_event_handler(Events.ITERATION_STARTED, self._update_progress)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._stop_on_timeout)

    def state_dict(self) -> dict[str, float]:
        return {"seconds": self.seconds, "training": self._training_seconds, "used_up": self._exhausted_minutes}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._previous_seconds, self._training_seconds = state["seconds"], state["training"]
        self._exhausted_minutes = state["used_up"]

    def _start_timer(self, engine: Any) -> None:
        self._last_update_time = time.monotonic()
        engine.state.progress, engine.state.seconds = 0.0, self.seconds
        if self.minutes is not None:
            engine.state.max_epochs = engine.state.epoch if self.minutes <= self._exhausted_minutes else sys.maxsize

    def _update_progress(self, engine: Any) -> None:
        state, now = get_training_state(engine), time.monotonic()
        self._training_seconds += now - self._last_update_time
        self._last_update_time, state.seconds = now, self.seconds
        if self.minutes is None:
            state.progress = state.compute_step_progress()
            return
        # A validation is sharded across ranks, but rank 0 computes the report alone.
        report_seconds = REPORT_SECONDS + REPORT_VALIDATIONS * get_process_count() * state.validation_seconds
        remaining_seconds = (
            60 * self.minutes - min(report_seconds, MAX_REPORT_FRACTION * 60 * self.minutes) - state.seconds
        )
        progress = (
            self._training_seconds / (self._training_seconds + remaining_seconds) if remaining_seconds > 0 else 1.0
        )
        state.progress = max(gather_lists([progress]))  # all processes must stop at the same step

    def _stop_on_timeout(self, engine: Any) -> None:
        if self.minutes is not None and engine.state.progress >= 1:
            self._exhausted_minutes = self.minutes
            engine.state.max_epochs = engine.state.epoch
            engine.terminate_epoch()


class WarmupDecaySchedule:
    """Raise the learning rate linearly, then lower it to zero, over the trainer's epochs or its `TimeBudget`.

    Args:
        optimizers: one or several; their learning rates at construction are the peaks.
        warmup: the fraction of the run before the peak.
    """

    def __init__(self, optimizers: Optimizer | Sequence[Optimizer], warmup: float = 0.05) -> None:
        self.peak_rates = [
            (optimizer, [group["lr"] for group in optimizer.param_groups]) for optimizer in ensure_tuple(optimizers)
        ]
        self.warmup = warmup

    def attach(self, engine: Any) -> None:
        get_training_state(engine)  # converts the state before the run starts
        engine.add_event_handler(Events.ITERATION_STARTED, self)

    def __call__(self, engine: Any) -> None:
        progress = get_training_state(engine).get_progress()
        factor = progress / self.warmup if progress < self.warmup else (1 - progress) / (1 - self.warmup)
        for optimizer, peak_rates in self.peak_rates:
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * factor
