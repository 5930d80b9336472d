"""Write an evaluation's scores and report."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ignite.engine import Events

from monai_ext.bundle import read_metadata, refuse_earlier_results, write_results
from monai_ext.bundle.location import read_json
from monai_ext.bundle.results import DrawFigures
from monai_ext.handlers.feature_embedding import FeatureEmbedding
from monai_ext.handlers.run_writer import TRAINING_FILE
from monai_ext.handlers.validation import CaseScores
from monai_ext.metrics import Scoring, to_table
from monai_ext.metrics.convergence import list_convergence_notes
from monai_ext.utils.distributed import get_process_rank
from monai_ext.utils.files import StrPath
from monai_ext.visualize import plot_history

__all__ = ["ReportWriter"]

logger = logging.getLogger(__name__)


class ReportWriter(CaseScores):
    """Score the cases of a `CaseEvaluator`, then write ``metrics.json``, ``metrics.csv`` and ``report.html``.

    Args:
        scoring: computes the task's scores.
        figures: takes the table of cases and a function that recomputes a row's case, and returns figures by caption.
        output_dir: directory for the result files; created if missing.
        bundle_root: the bundle being scored, for its name and its training curves.
        notes: sentences about the cases, for the report.
        embedding: collects the features of a classifier, for a t-SNE figure.
    """

    def __init__(
        self,
        scoring: Scoring,
        figures: DrawFigures,
        output_dir: StrPath,
        bundle_root: StrPath,
        notes: Sequence[str],
        embedding: FeatureEmbedding | None = None,
    ) -> None:
        super().__init__(scoring)
        self.figures, self.output_dir, self.bundle_root, self.notes = figures, output_dir, bundle_root, notes
        self.embedding = embedding

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._check_output_directory)
        super().attach(engine)
        if self.embedding:
            self.embedding.attach(engine)
        engine.add_event_handler(Events.COMPLETED, self._write_report)

    def _check_output_directory(self) -> None:
        """Reject the results of another job. The engine starts under the output lock, unlike the config's own check."""
        if not self.rows:  # an engine that runs again replaces its own report
            refuse_earlier_results(self.output_dir)

    def _write_report(self, engine: Any) -> None:
        if not self.rows or get_process_rank() != 0:
            return
        engine.state.output = None  # otherwise the last case stays in memory while the figures load others
        metadata, cases = read_metadata(self.bundle_root), engine.dataset.data
        figures = dict(self.figures(to_table(self.rows), lambda row: engine.process(cases[self.indices[row]])))
        figures |= self.embedding.plot_figures() if self.embedding else {}
        notes = [*self.notes, *(f"Not scored: {error}" for error in engine.faults)]
        if (history_path := Path(self.bundle_root, TRAINING_FILE)).is_file():
            history = read_json(history_path)["history"]
            figures["Training"] = plot_history(history)
            notes += list_convergence_notes(history)
        if metadata.get("monai_ext", {}).get("simulated"):
            notes.append("The model was trained on simulated data.")
        write_results(self.output_dir, metadata["name"], self.rows, self.scoring, figures, notes)
