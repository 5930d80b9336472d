"""Write and read a run's markers: the m/z values that contribute most to its predictions."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events

from monai_ext.bundle.location import FORMAT_VERSION, WEIGHTS, check_format, read_json
from monai_ext.bundle.weights import load_tensors
from monai_ext.data import MassAxis, SpectrumDataset, atomic_write, write_csv, write_json
from monai_ext.metrics import find_markers, pool_markers
from monai_ext.utils.distributed import get_process_rank
from monai_ext.utils.files import StrPath
from monai_ext.visualize import plot_markers

__all__ = ["MarkerWriter", "read_markers"]

MARKER_FILE = "markers.json"
SAMPLED_VALUES = 2**26


class MarkerWriter:
    """After training, write `find_markers` for the saved weights to ``markers.csv``, ``.png`` and ``.json``.

    Args:
        output_dir: the run directory.
        network: the network being trained.
        dataset: the training spectra.
        plan: the training plan, with ``axis`` and ``classes``.
    """

    def __init__(
        self, output_dir: StrPath, network: torch.nn.Module, dataset: SpectrumDataset, plan: Mapping[str, Any]
    ) -> None:
        self.output_dir, self.network, self.dataset, self.plan = Path(str(output_dir)), network, dataset, plan

    def attach(self, engine: Any) -> None:
        if get_process_rank() == 0:
            engine.add_event_handler(Events.COMPLETED, self._write_markers)

    def _write_markers(self) -> None:
        network = deepcopy(self.network).eval()
        sample, classes = self.dataset.sample(SAMPLED_VALUES), self.plan["classes"]
        network.load_state_dict(load_tensors(self.output_dir / WEIGHTS))
        markers = find_markers(network, sample["image"], sample["label"], MassAxis.of(self.plan["axis"]), classes)
        write_json(self.output_dir / MARKER_FILE, {"format_version": FORMAT_VERSION, "markers": markers})
        write_csv(self.output_dir / "markers.csv", markers)
        with atomic_write(self.output_dir / "markers.png") as temporary_path:
            plot_markers(markers, classes).savefig(temporary_path, dpi=100)


def read_markers(runs: Sequence[StrPath]) -> list[dict[str, Any]]:
    """Return the markers of one run, or the pooled markers of several `runs`. Runs without markers are skipped."""
    tables = []
    for path in (Path(run, MARKER_FILE) for run in runs):
        if path.is_file():
            content = read_json(path)
            check_format(path, content.get("format_version"))
            tables.append(content["markers"])
    return pool_markers(tables)
