"""Write ``volumes.csv``, the size of each class in each prediction."""

import csv
import json
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from monai_ext.data import InputError, claim_folder, reading, single_process, write_csv
from monai_ext.data.class_table import ClassTable
from monai_ext.data.readers.mask_values import count_values, format_mask_value
from monai_ext.utils.distributed import barrier, get_process_rank
from monai_ext.utils.files import StrPath, format_csv_cell

__all__ = ["VolumeTable"]

COLUMNS = ("name", "class", "label_value", "voxels", "volume_ml", "area_mm2")


class VolumeTable:
    """``volumes.csv``: a row per input and class, with its voxel count and its volume in mL, or its area if it is 2D.

    A size in physical units is empty if the input has no pixel size. Each process appends to a hidden journal before a
    prediction is written, and the journals are merged into the table at the end, so an interruption loses no row.

    Args:
        output_dir: the directory for the table; created if missing.
        plan: a run's plan, for its classes and regions. A region gets a row in addition to those of its classes.
        class_indices: the predictions hold class indices instead of label values.
    """

    def __init__(self, output_dir: StrPath, plan: Mapping[str, Any], class_indices: bool = False) -> None:
        self.path, self._journal_dir = Path(str(output_dir), "volumes.csv"), Path(str(output_dir), ".volumes")
        self._journal = self._journal_dir / f"{time.time_ns():020}-{get_process_rank()}.jsonl"
        names = plan["classes"]
        self._values = list(range(len(names))) if class_indices else ClassTable.from_plan(plan).output_values
        self._regions = {name: [index] for index, name in enumerate(names) if index}
        for region in plan.get("regions") or ():
            if len(region["classes"]) > 1:
                self._regions[region["name"] + " (with nested classes)" * (region["name"] in names)] = region["classes"]

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._read_existing_rows)  # rejects a foreign file before any work
        engine.add_event_handler(Events.COMPLETED, self._finish)

    def __call__(self, item: Mapping[str, Any]) -> None:
        """Append the rows of `item`, whose ``pred`` holds class indices, to this process's journal."""
        counts, name = count_values(item["pred"].cpu().numpy()), item["name"].encode(errors="backslashreplace").decode()
        rows, voxel_size = [], _measure_voxel(item["image"])
        for region_name, indices in self._regions.items():
            count = sum(counts.get(index, 0) for index in indices)
            values = " ".join(format_mask_value(self._values[index]) for index in indices)
            sizes = {column: float(f"{count * size:.7g}") for column, size in voxel_size.items()}
            rows.append({"name": name, "class": region_name, "label_value": values, "voxels": count, **sizes})
        self._journal_dir.mkdir(parents=True, exist_ok=True)
        with self._journal.open("a", encoding="utf-8") as file:
            file.write(json.dumps(rows) + "\n")

    def recover(self) -> None:
        """Merge the journals of a job that was interrupted after its last prediction, when nothing is left to run."""
        if get_process_rank() == 0 and self._journal_dir.exists():
            with single_process(), claim_folder(self.path.parent):
                self._finish()

    def _finish(self) -> None:
        barrier()
        if get_process_rank() != 0 or not self._journal_dir.exists():
            return
        rows_by_name = self._read_existing_rows()
        for path in sorted(self._journal_dir.glob("*.jsonl")):
            for line in path.read_text(encoding="utf-8").split("\n")[:-1]:  # the last part is empty or truncated
                rows = json.loads(line)
                rows_by_name[format_csv_cell(rows[0]["name"])] = rows
        write_csv(self.path, [row for name in sorted(rows_by_name) for row in rows_by_name[name]], COLUMNS)
        shutil.rmtree(self._journal_dir)

    def _read_existing_rows(self) -> dict[str, list[dict[str, Any]]]:
        rows_by_name: dict[str, list[dict[str, Any]]] = {}
        if self.path.exists():
            with reading(self.path, "a volume table"), self.path.open(encoding="utf-8-sig", newline="") as file:
                reader = csv.DictReader(file)
                if missing := [column for column in COLUMNS if column not in (reader.fieldnames or ())]:
                    raise InputError(f"{self.path}: exists, but has no column {missing[0]!r}; move it away")
                for row in reader:
                    rows_by_name.setdefault(row["name"], []).append(row)
        return rows_by_name


def _measure_voxel(image: Any) -> dict[str, float]:
    """Return a voxel's ``volume_ml``, or its ``area_mm2`` in a single slice, or nothing if its size is unknown."""
    meta = getattr(image, "meta", {})
    mm_per_unit = meta.get("mm_per_unit", 1.0 if meta else 0)  # MONAI's loaders give mm
    if image.ndim != 4 or not mm_per_unit:
        return {}
    axes, geometry = np.asarray(meta["affine"])[:3, :3].T * mm_per_unit, meta.get("nifti_geometry", {})
    has_transform = geometry.get("qform_code") or geometry.get("sform_code")
    if meta.get("unit") == "unknown" and not has_transform and np.allclose(np.linalg.norm(axes, axis=1), 1):
        return {}  # a header's default values
    if 1 not in image.shape[1:]:
        return {"volume_ml": abs(float(np.linalg.det(axes))) / 1000}
    slice_axis = max(axis for axis, length in enumerate(image.shape[1:]) if length == 1)
    return {"area_mm2": float(np.linalg.norm(np.cross(*np.delete(axes, slice_axis, axis=0))))}
