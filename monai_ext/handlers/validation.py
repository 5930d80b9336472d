"""Validate during training, and score the cases of any evaluation."""

import time
from typing import Any

import torch
from ignite.engine import Events

from monai_ext.engines import CaseEvaluator
from monai_ext.engines.training_state import get_training_state
from monai_ext.metrics import Scoring, to_table
from monai_ext.utils.distributed import gather_by_index, gather_lists, get_process_count

__all__ = ["CaseScores", "PeriodicValidation"]

MAX_VALIDATION_FRACTION = 0.05


class CaseScores:
    """Score each case of a `CaseEvaluator` into `rows`, and put their summary in ``engine.state.metrics``."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.rows: list[dict[str, Any]] = []
        self.indices: list[int] = []
        self._local_rows: dict[int, dict[str, Any]] = {}

    def attach(self, engine: Any) -> None:
        get_training_state(engine)  # converts the state before the run starts
        engine.add_event_handler(Events.STARTED, self._reset_rows)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._score_case)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._summarize_scores)

    def _reset_rows(self) -> None:
        self._local_rows = {}

    def _score_case(self, engine: Any) -> None:
        if (item := engine.state.output) is not None:
            identity = {key: item[key] for key in ("name", "patient", "lab") if key in item}
            self._local_rows[engine.state.batch] = identity | self.scoring.case(item)

    def _summarize_scores(self, engine: Any) -> None:
        rows = gather_by_index(self._local_rows)
        self.rows, self.indices = list(rows.values()), list(rows)
        if self.rows:
            engine.state.metrics = self.scoring.summary(to_table(self.rows))
            get_training_state(engine).rank_score = self.scoring.rank(engine.state.metrics)


class PeriodicValidation:
    """Validate every `interval` epochs and after the last one. Under ``torchrun``, the cases are sharded.

    The scores are added to the trainer's ``state.metrics`` as ``val_NAME``. ``state.rank_score`` is the model
    selection score, or None after an epoch without validation.

    Args:
        validator: an evaluator with `CaseScores`.
        interval: the number of epochs between validations.
        timed: the run has a time budget, so skip validations that would take more than 5% of it.
    """

    def __init__(self, validator: CaseEvaluator, interval: int = 1, timed: bool = False) -> None:
        self.validator = validator
        self.interval = interval
        self.timed = timed
        self._next_validation_time = 0.0

    def attach(self, engine: Any) -> None:
        get_training_state(engine)  # converts the state before the run starts
        engine.add_event_handler(Events.EPOCH_COMPLETED, self)

    def __call__(self, engine: Any) -> None:
        state, start = get_training_state(engine), time.monotonic()
        state.rank_score = None
        is_due = state.epoch % self.interval == 0 and all(gather_lists([start >= self._next_validation_time]))
        if not (is_due or state.epoch == state.max_epochs):
            return
        if get_process_count() > 1:  # the normalization statistics differ between ranks
            for buffer in self.validator.network.buffers():
                torch.distributed.broadcast(buffer, src=0)
        self.validator.run(state.epoch)
        state.validation_seconds = time.monotonic() - start
        if self.timed:
            self._next_validation_time = start + state.validation_seconds / MAX_VALIDATION_FRACTION
        state.metrics |= {f"val_{name}": value for name, value in self.validator.state.metrics.items()}
        state.rank_score = get_training_state(self.validator).rank_score
