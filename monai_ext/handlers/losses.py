"""Monitor the training losses."""

import math
from collections import defaultdict
from typing import Any

import torch
from ignite.engine import Events

from monai_ext.data import InputError

__all__ = ["LossMonitor"]

GPU_READ_INTERVAL = 50


class LossMonitor:
    """Put each epoch's mean losses in ``engine.state.metrics``, and stop at the first loss that is not finite.

    A loss is an output whose key ends in ``loss``. Stopping mid-epoch leaves the saved weights and the checkpoint
    of the last complete epoch intact. Reading a loss synchronizes a GPU, so there losses are read every 50 steps.
    """

    def __init__(self) -> None:
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._pending: list[tuple[int, str, torch.Tensor]] = []

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._record_losses)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._average_losses)

    def _record_losses(self, engine: Any) -> None:
        step, output = engine.state.iteration, engine.state.output
        # Decollating repeats the batch's loss for each of its items.
        for key, value in (output[0] if isinstance(output, list) else output).items():
            if str(key).endswith("loss"):
                self._pending.append((step, str(key), torch.as_tensor(value).detach().clone()))
        if step % GPU_READ_INTERVAL == 0 or all(loss.is_cpu for *_, loss in self._pending):
            self._read_pending_losses()

    def _read_pending_losses(self) -> None:
        pending, self._pending = self._pending, []
        for step, key, tensor in pending:
            if not math.isfinite(loss := float(tensor)):
                raise InputError(
                    f"the {key} became {loss} at step {step}. The last valid weights are kept; "
                    "continue with --resume and a lower learning_rate"
                )
            self._losses[key].append(loss)

    def _average_losses(self, engine: Any) -> None:
        self._read_pending_losses()
        engine.state.metrics = {key: sum(values) / len(values) for key, values in self._losses.items()}
        self._losses.clear()
