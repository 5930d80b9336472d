"""Write files atomically."""

import csv
import json
import math
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

__all__ = ["atomic_write", "write_csv", "write_json", "write_text"]

StrPath = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yield a hidden temporary path with the directory and extension of `path`, and rename it to `path` on success."""
    final_path = Path(path)
    final_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = final_path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}{''.join(final_path.suffixes[-2:])}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(final_path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):  # ENOSPC has no file name
            error.filename = str(final_path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of interrupted writes. No other process may be writing to `directory`."""
    for path in directory.glob(f"{PARTIAL_PREFIX}*"):
        path.unlink()


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: StrPath, content: Any) -> None:
    """Write JSON atomically. NaN and infinity, which JSON lacks, become null."""
    finite_content = json.loads(json.dumps(content), parse_constant=lambda _: None)
    write_text(path, json.dumps(finite_content, indent=2) + "\n")


def write_csv(path: StrPath, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """Write `rows` atomically. A string that a spreadsheet would evaluate as a formula gets a leading apostrophe.

    `columns` are the first columns, and are written even if `rows` is empty.
    """
    columns = list(dict.fromkeys([*columns, *(column for row in rows for column in row)]))
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(format_csv_cell, columns))
        writer.writerows([format_csv_cell(row.get(column)) for column in columns] for row in rows)


def format_csv_cell(value: Any) -> Any:
    """Return `value` as a CSV cell: a formula is escaped, and NaN becomes empty."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return None if isinstance(value, float) and math.isnan(value) else value
