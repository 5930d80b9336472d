"""Write ``metrics.json``, ``metrics.csv`` and ``report.html``."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_ext.bundle.location import FORMAT_VERSION
from monai_ext.data import refuse_to_overwrite, write_csv, write_json
from monai_ext.metrics import Scoring, bootstrap_intervals, to_table
from monai_ext.metrics.scoring import MIN_INTERVAL_PATIENTS, Table
from monai_ext.utils.distributed import get_process_rank
from monai_ext.utils.files import StrPath
from monai_ext.visualize import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["refuse_earlier_results", "write_results"]

RESULT_FILES = ("metrics.csv", "report.html", "metrics.json")
DrawFigures = Callable[[Mapping[str, Any], Callable[[int], dict] | None], Mapping[str, "Figure"]]


def refuse_earlier_results(output_dir: StrPath) -> None:
    """Raise `InputError` if `output_dir` already contains the results of an evaluation."""
    refuse_to_overwrite(Path(str(output_dir), name) for name in RESULT_FILES)


def write_results(
    folder: StrPath,
    title: str,
    rows: Sequence[Mapping[str, Any]],
    scoring: Scoring,
    figures: Mapping[str, "Figure"],
    notes: Sequence[str] = (),
    tables: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
) -> dict[str, Any]:
    """Summarize the per-case `rows`, write the result files to `folder`, and return the content of ``metrics.json``.

    Columns that start with ``_`` are used only to pool folds, so they are omitted from the CSV and the HTML report.
    """
    table = to_table(rows)
    scores, intervals = scoring.summary(table), bootstrap_intervals(scoring.summary, table)
    notes = [*describe_sample(table), *notes, *scoring.list_notes(table)]
    all_tables = {**(tables or {}), **scoring.tables(table), "Cases": rows}
    content = {"format_version": FORMAT_VERSION, "scores": scores, "intervals": intervals, "notes": notes}
    content |= {caption.lower(): rows for caption, rows in all_tables.items()}
    visible_rows = [{key: value for key, value in row.items() if not key.startswith("_")} for row in rows]
    report = Report(
        title, notes, scores, intervals, scoring.descriptions, figures, all_tables | {"Cases": visible_rows}
    )
    write_result_files(folder, visible_rows, report, content)
    return content


def describe_sample(table: Table) -> list[str]:
    """Return the report's notes on the number of cases and patients in `table`."""
    case_count, patient_count = len(set(table["name"])), len(set(table["patient"]))
    notes = [f"{case_count} case{'s' * (case_count > 1)} of {patient_count} patient{'s' * (patient_count > 1)}."]
    if patient_count < MIN_INTERVAL_PATIENTS:
        notes.append(f"Confidence intervals require at least {MIN_INTERVAL_PATIENTS} patients.")
    return notes


def write_result_files(
    output_dir: StrPath, rows: Sequence[Mapping[str, Any]], report: Report, content: Mapping[str, Any]
) -> None:
    """Write the `RESULT_FILES` to `output_dir`, on rank 0 only."""
    if get_process_rank() == 0:
        csv_path, report_path, json_path = (Path(str(output_dir), name) for name in RESULT_FILES)
        write_csv(csv_path, rows)
        report.write(report_path)
        write_json(json_path, content)
