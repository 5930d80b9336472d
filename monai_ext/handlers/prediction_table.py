"""Write ``predictions.csv`` incrementally, so that an interrupted batch can be resumed."""

import csv
import io
import json
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.data import InputError, atomic_write, reading, refuse_to_overwrite
from monai_ext.data.identity.result_record import get_active_record
from monai_ext.utils.distributed import barrier, get_process_rank
from monai_ext.utils.files import StrPath, format_csv_cell

__all__ = ["PredictionTable"]

FORMAT_VERSION = 1
OVERWRITE_ADVICE = "choose another output directory, or add --resume"
AXES = ("x", "y", "z")


class _JournalEntry(NamedTuple):
    """The location of one input's rows in a journal."""

    columns: list[str]
    journal: Path
    start: int
    size: int


class PredictionTable:
    """``predictions.csv``: ``image``, any coordinates, ``prediction``, and a ``probability_CLASS`` for each class.

    Each process appends its rows to a hidden journal file, and `finish` merges the journals with any existing table.
    Memory therefore does not grow with the row count, and an interruption loses only the current input.

    Args:
        output_dir: the directory for the table; created if missing.
        cases: all inputs, in the order of their rows.
        classes: the class names.
        resume: keep existing rows instead of raising `InputError`.
    """

    def __init__(
        self, output_dir: StrPath, cases: Sequence[dict], classes: Sequence[str], resume: bool = False
    ) -> None:
        self.path, self._journal_dir = Path(output_dir, "predictions.csv"), Path(output_dir, ".rows")
        self.cases, self.resume = cases, resume
        self._score_columns = ["prediction", *(f"probability_{name}" for name in classes)]
        self._class_cells = [_quote_cell(name) for name in classes]
        self._journal = self._journal_dir / f"{uuid.uuid4().hex}.v{FORMAT_VERSION}"

    def pending(self) -> list[dict]:
        """Return the cases that have no rows yet. Without ``resume``, existing rows raise `InputError`.

        Within a bundle's inference, existing rows must also come from the same input, weights and settings.
        """
        if not self.cases:
            return []
        if not self.resume:
            refuse_to_overwrite([self.path, self._journal_dir], OVERWRITE_ADVICE)
        done, cases = self.done(), {_format_path(case["image"]): case for case in self.cases}
        pending = [case for image, case in cases.items() if image not in done]
        if record := get_active_record():
            for image in sorted(done):
                record.verify_result(self.path, cases.get(image), row=image)
            for image, case in cases.items():
                record.schedule_result(self.path, case, row=image)
        # An engine without cases does not run, so unmerged journals require at least one case.
        return pending or list(self.cases[-1:] if self._journal_dir.exists() else [])

    def done(self) -> set[str]:
        """Return the ``image`` cells of the inputs that have rows."""
        return {row["image"] for row in self._read_existing_rows()} | self._index_journals().keys()

    def get_other_images(self, cases: Sequence[dict]) -> set[str]:
        """Return the ``image`` cells of the inputs that have rows and are not among `cases`."""
        return self.done() - {_format_path(case["image"]) for case in cases}

    def add(
        self,
        image: StrPath,
        probabilities: np.ndarray,
        coordinates: np.ndarray | None = None,
        details: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Append the rows of `image`: `probabilities` (rows, classes), NaN if missing, at `coordinates` (rows, 0-3).

        `details` are further columns, whose cells must need no quoting.
        """
        endings = map(",".join, zip([""] * len(probabilities), *(details or {}).values(), strict=True))
        positions = np.empty((len(probabilities), 0), int) if coordinates is None else coordinates
        # Only the few text cells need quoting. The csv module would take as long as a small network's inference.
        image_cell = _quote_cell(_format_path(image))
        position_format, value_format = ",%d" * positions.shape[1], ",%.7g" * len(self._class_cells)
        parts = positions, probabilities, probabilities.argmax(1), np.isnan(probabilities).any(1)
        rows = "".join(
            f"{image_cell}{position_format % tuple(position)},"
            f"{',' * len(values) if is_missing else self._class_cells[predicted] + value_format % tuple(values)}"
            f"{ending}\r\n"
            for position, values, predicted, is_missing, ending in zip(
                *(part.tolist() for part in parts), endings, strict=True
            )
        ).encode()
        columns = ["image", *AXES[: positions.shape[1]], *self._score_columns, *(details or ())]
        header = json.dumps([_format_path(image), columns, len(rows)])
        self._journal_dir.mkdir(parents=True, exist_ok=True)
        try:
            with self._journal.open("ab") as file:
                file.writelines([header.encode(), b"\n", rows])
        except OSError as error:
            error.filename = str(self.path)  # ENOSPC errors have no filename
            raise

    def finish(self) -> None:
        """Merge the journals into the table. Under ``torchrun``, every process must call this."""
        barrier()
        if get_process_rank() == 0 and self._journal_dir.exists():
            if entries := self._index_journals():
                self._merge_journals(entries)
            shutil.rmtree(self._journal_dir)

    def _merge_journals(self, entries: dict[str, _JournalEntry]) -> None:
        used_columns = {
            *next(self._read_existing_rows(), ()),
            *(name for entry in entries.values() for name in entry.columns),
        }
        columns = ["image", *(axis for axis in AXES if axis in used_columns), *self._score_columns]
        columns += sorted(used_columns - set(columns))  # details, and columns added by the user
        order = dict.fromkeys([*(_format_path(case["image"]) for case in self.cases), *entries])
        with atomic_write(self.path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(row for row in self._read_existing_rows() if row["image"] not in entries)
            for entry in (entries[image] for image in order if image in entries):
                with entry.journal.open("rb") as journal:
                    journal.seek(entry.start)
                    rows = journal.read(entry.size).decode()
                if entry.columns == columns:
                    file.write(rows)
                else:
                    writer.writerows(csv.DictReader(io.StringIO(rows, newline=""), entry.columns))

    def _index_journals(self) -> dict[str, _JournalEntry]:
        """Return the journal entries by image, skipping a truncated last entry."""
        entries = {}
        for path in sorted(self._journal_dir.glob(f"*.v{FORMAT_VERSION}")):
            with reading(path, "predictions"), path.open("rb") as file:
                end = path.stat().st_size
                while (header := file.readline()).endswith(b"\n"):
                    image, columns, size = json.loads(header)
                    self._check_columns(columns)
                    if (start := file.tell()) + size <= end:
                        entries[image] = _JournalEntry(columns, path, start, size)
                    file.seek(start + size)
        return entries

    def _read_existing_rows(self) -> Iterator[dict[str, str]]:
        if self.path.exists():
            with reading(self.path, "predictions"), self.path.open(encoding="utf-8-sig", newline="") as file:
                rows = csv.DictReader(file)
                self._check_columns(rows.fieldnames or ())
                yield from rows

    def _check_columns(self, columns: Sequence[str]) -> None:
        if missing := [name for name in ("image", *self._score_columns) if name not in columns]:
            raise InputError(
                f"{self.path}: cannot resume: the existing rows have no column {missing[0]!r}; choose another "
                "output directory"
            )


def _format_path(image: StrPath) -> str:
    """Return `image` as it is stored in the table, with non-UTF-8 bytes escaped."""
    return format_csv_cell(str(image).encode(errors="backslashreplace").decode())


def _quote_cell(text: str) -> str:
    line = io.StringIO()
    csv.writer(line).writerow([format_csv_cell(text)])
    return line.getvalue().removesuffix("\r\n")
