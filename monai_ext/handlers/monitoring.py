"""Show progress on the terminal and in TensorBoard."""

import logging
from pathlib import Path
from typing import Any

from ignite.engine import Events
from monai.engines import Trainer

from monai_ext.engines.training_state import get_training_state
from monai_ext.utils.distributed import get_process_rank
from monai_ext.utils.files import StrPath
from monai_ext.utils.progress import create_progress_bar
from monai_ext.visualize.report import format_number

__all__ = ["ProgressReporter", "TensorBoardLog"]

logger = logging.getLogger(__name__)


class ProgressReporter:
    """A progress bar on a terminal and, for a trainer, one log line per epoch."""

    def __init__(self, title: str) -> None:
        self.bar = create_progress_bar()
        self.task = self.bar.add_task(title, total=1)

    def attach(self, engine: Any) -> None:
        if get_process_rank() != 0:
            return
        engine.add_event_handler(Events.STARTED, lambda: self.bar.start())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._update_bar)
        engine.add_event_handler(Events.COMPLETED, lambda: self.bar.stop())
        engine.add_event_handler(Events.EXCEPTION_RAISED, self._stop_bar_on_error)
        if isinstance(engine, Trainer):
            get_training_state(engine)  # converts the state before the run starts
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._log_epoch)

    def _update_bar(self, engine: Any) -> None:
        state = engine.state
        completed = state.get_progress() if isinstance(engine, Trainer) else state.iteration / state.epoch_length
        self.bar.update(self.task, completed=completed)

    def _stop_bar_on_error(self, engine: Any, error: BaseException) -> None:
        self.bar.stop()  # restores the terminal's cursor
        raise error

    def _log_epoch(self, engine: Any) -> None:
        state = get_training_state(engine)
        scores = "  ".join(f"{name} {format_number(value)}" for name, value in list(state.metrics.items())[:4])
        seconds = self.bar.tasks[0].elapsed if state.seconds is None else state.seconds
        logger.info("%3.0f%%  step %d  %.0f s  %s", 100 * state.get_progress(), state.iteration, seconds, scores)


class TensorBoardLog:
    """Log each epoch's losses and scores to ``output_dir/logs``.

    MONAI's handler creates its directory on construction, which would modify `output_dir` before it is checked.
    """

    def __init__(self, output_dir: StrPath) -> None:
        self.log_directory = Path(str(output_dir), "logs")

    def attach(self, engine: Any) -> None:
        if get_process_rank() == 0:
            engine.add_event_handler(Events.STARTED, self._open_writer)
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._write_scalars)
            engine.add_event_handler(Events.COMPLETED, lambda: self._writer.close())

    def _open_writer(self, engine: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(self.log_directory), purge_step=engine.state.iteration + 1)

    def _write_scalars(self, engine: Any) -> None:
        for name, value in engine.state.metrics.items():
            self._writer.add_scalar(name, value, engine.state.iteration)
        self._writer.flush()
