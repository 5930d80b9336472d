"""Write the predictions of an inference."""

from collections.abc import Callable
from typing import Any

from ignite.engine import Events

__all__ = ["PredictionWriter"]


class PredictionWriter:
    """Pass each completed case of a `CaseEvaluator` to the function `write`."""

    def __init__(self, write: Callable[[dict], object]) -> None:
        self.write = write

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)

    def __call__(self, engine: Any) -> None:
        if engine.state.output is not None:
            self.write(engine.state.output)
