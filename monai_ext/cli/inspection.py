"""The command that describes data before training."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer

from monai_ext.cli.bundles import Overrides, Preset

if TYPE_CHECKING:
    from monai_ext.bundle.case_summary import CaseSummary
    from monai_ext.bundle.inspection import DataSummary

MAX_CELL_ITEMS = 4


def handle_inspect(
    data: Annotated[Path, typer.Argument(help="A directory, a CSV, a Decathlon JSON or a single file.")],
    bundle: Annotated[
        str | None, typer.Option(help="Read the data as this bundle does. By default by file type.")
    ] = None,
    preset: Preset = None,
    fold: Annotated[str | None, typer.Option(metavar="K/N", help="Show the split of fold K of N.")] = None,
    overrides: Overrides = None,
) -> None:
    """Print the cases, patients, split, classes, spacings and skipped files that a training would have."""
    from monai_ext.bundle import inspect_data, parse_settings
    from monai_ext.data import InputError

    summary = inspect_data(data, bundle, preset, parse_settings(overrides or []) | ({"fold": fold} if fold else {}))
    _print_summary(summary, data.absolute() if data.is_dir() else data.absolute().parent)
    if summary.errors:
        raise InputError("\n".join(summary.errors))


def _print_summary(summary: "DataSummary", root: Path) -> None:
    def format_path(path: Path) -> str:
        return os.path.relpath(path, root)

    cases = summary.cases
    _print_table(
        "Cases",
        ("image", "label", "patient", "split", "size", "spacing", "classes"),
        [
            (
                *(_format_files(list(map(format_path, paths))) for paths in (case.images, case.labels)),
                *(case.patient, case.split, case.size, _format_spacing(case.spacing, case.unit)),
                ", ".join(case.classes) if len(case.classes) <= MAX_CELL_ITEMS else f"{len(case.classes)} classes",
            )
            for case in cases
        ],
    )
    series_rows = [(format_path(item.path), item.patient_id, str(item), item.uid) for item in summary.series]
    _print_table("DICOM series", ("path", "PatientID", "content", "UID"), series_rows)
    _print_table("Skipped", ("file", "reason"), [(format_path(path), text) for path, text in summary.skipped.items()])
    splits = [name for name in ("train", "val", "test") if any(case.split == name for case in cases)]
    counts = Counter((name, split) for case in cases for name in case.classes for split in (case.split, "all"))
    columns = splits or ["all"]
    class_rows = [(name, *(str(counts[name, split]) for split in columns)) for name in summary.classes]
    _print_table("Classes, with their number of cases", ("class", *columns), class_rows)
    for note in summary.notes:
        print(note)
    choice = f", chosen for {summary.data_type}; --bundle selects another" if summary.data_type else ""
    print(f"Bundle: {summary.bundle}{choice}")
    print(f"Data: {_format_counts(cases)}; skipped files: {len(summary.skipped)}")
    for split in splits:
        print(f"  {split}: {_format_counts([case for case in cases if case.split == split])}")
    _print_spacings(cases)


def _print_spacings(cases: Sequence["CaseSummary"]) -> None:
    spacings = defaultdict(list)
    for case in (case for case in cases if case.spacing):
        spacings[case.unit, len(case.spacing)].append(case.spacing)
    for (unit, _), rows in spacings.items():
        low, middle, high = (
            _format_spacing(map(reduce, zip(*rows, strict=True)), unit) for reduce in (min, median, max)
        )
        print(f"Spacing: {middle}" + f" (median), from {low} to {high}" * (low != high))
    if missing_count := sum(not case.spacing for case in cases):
        print(f"Spacing: not stated for {missing_count} of {len(cases)} cases")


def _format_counts(cases: Sequence["CaseSummary"]) -> str:
    counts = {"case": len(cases), "patient": len({case.patient for case in cases} - {""})}
    return " of ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count) or "no cases"


def _format_files(paths: Sequence[str]) -> str:
    return "".join(paths[:1]) + f" and {len(paths) - 1} more" * (len(paths) > 1)


def _format_spacing(spacing: Iterable[float], unit: str) -> str:
    return f"{' x '.join(f'{length:.3g}' for length in spacing)} {unit}".strip()


def _print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` in aligned columns, omitting empty columns. A table without rows prints nothing."""
    if not rows:
        return
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))
    print(f"{title}:", *(f"  {line}" for line in lines), "", sep="\n")
