"""The typed engine state through which the training handlers communicate."""

from typing import Any

from ignite.engine import Engine, State


class TrainingState(State):
    """Ignite's `State` with the fields that our handlers share. Obtain it with `get_training_state`.

    Attributes:
        progress: the completed fraction of the run, set by `TimeBudget`. See also `get_progress`.
        seconds: the elapsed time, including the time before a resume; set by `TimeBudget`.
        validation_seconds: the duration of the last validation.
        rank_score: the model selection score of this epoch, or None if the epoch had no validation.
        checkpointed: the objects whose ``state_dict`` `RunWriter` saves and restores, by name.
    """

    def __init__(self, **fields: Any) -> None:
        self.progress: float | None = None
        self.seconds: float | None = None
        self.validation_seconds = 0.0
        self.rank_score: float | None = None
        self.checkpointed: dict[str, Any] = {}
        super().__init__(**fields)

    def compute_step_progress(self) -> float:
        """Return the fraction of all steps that precedes the midpoint of the current step."""
        epoch_count = self.max_epochs or 1
        if self.epoch_length is None:  # an iterator, whose length is known after the first epoch
            return 0.5 / epoch_count
        return (self.iteration - 0.5) / (epoch_count * self.epoch_length)

    def get_progress(self) -> float:
        """Return the completed fraction of the run: `progress` if a handler sets it, and otherwise by steps."""
        return self.compute_step_progress() if self.progress is None else self.progress


def get_training_state(engine: Engine) -> TrainingState:
    """Return ``engine.state`` as a `TrainingState`. The first call converts it, and keeps all its attributes."""
    if not isinstance(engine.state, TrainingState):
        engine.state = TrainingState(**vars(engine.state))
    return engine.state


def keep_across_restarts(engine: Engine, name: str, part: Any) -> None:
    """Register `part` under `name`, so that `RunWriter` saves and restores its ``state_dict``."""
    get_training_state(engine).checkpointed[name] = part
