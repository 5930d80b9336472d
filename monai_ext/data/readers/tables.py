"""Read CSV tables as spreadsheets save them.

This uses `csv` rather than pandas, which neither finds a header below title rows nor reports a row's line number.
"""

import csv
import gzip
import io
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import normalize_name

__all__ = ["read_table"]

MAX_LIST_BYTES = 256 * 2**20
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50

Layout = tuple[str, int, list[str]]


def read_list_text(path: StrPath, start: int | None = None) -> str:
    """Return the text of the optionally gzipped file `path`, or only its first `start` characters.

    Bytes that are not valid UTF-8 become distinct escape sequences, so they cause an error only in cells that are used.
    """
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    with reading(path, "text"), opener(path, "rt", encoding="utf-8-sig", errors="backslashreplace") as file:
        too_large = start is None and Path(path).stat().st_size > MAX_LIST_BYTES
        if too_large or len(text := str(file.read(start or MAX_LIST_BYTES + 1))) > MAX_LIST_BYTES:
            raise InputError(f"{path}: is larger than {MAX_LIST_BYTES >> 20} MB, the size limit of a table")
    if "\0" in text:
        raise InputError(f"{path}: is a workbook, UTF-16 or binary data; save it as UTF-8 ('CSV UTF-8' in Excel)")
    return text


def describe_encoding_error(cell: str) -> str | None:
    """Return an error message if `read_list_text` has escaped invalid UTF-8 in `cell`, and otherwise None."""
    return "is not UTF-8, so save it as 'CSV UTF-8'" if re.search(r"\\x[89a-f][0-9a-f]", cell) else None


def read_table(
    path: StrPath,
    columns: Mapping[str, Collection[str]],
    required: str,
    layout: Layout | None = None,
    other_columns: bool = False,
) -> dict[int, dict[str, str]]:
    """Return the rows of a table by line number, each with those of `columns` that the table has.

    The header is the first row that names the `required` column, and the delimiter is the one that yields that name.
    Rows above the header, blank rows, ``#`` comments and repeated headers are skipped.

    Args:
        path: the table file.
        columns: the aliases of each requested column, in lowercase and without punctuation.
        required: the column that the table must have.
        layout: overrides the result of `find_header`. Line number 0 means that the table has no header.
        other_columns: also return the remaining columns, under their header text or as ``column N``.
    """
    text = read_list_text(path)
    with reading(path, "a table"):
        delimiter, header_line, header = layout or find_header(path, text, columns, required)
        names = get_column_names(header, columns)
        matched_names = [name for name in names if name]
        if duplicates := {name for name in matched_names if matched_names.count(name) > 1}:
            raise InputError(f"{path}, line {header_line}: more than one column maps to '{min(duplicates)}'")
        rows, width, required_index = {}, len(names), names.index(required)
        spellings = {required, *columns[required]}
        column_indices = [(name, index) for index, name in enumerate(names) if name]
        if other_columns:
            titles = [cell.strip() for cell in header]
            column_indices += [
                (title if title and titles.index(title) == index else f"column {index + 1}", index)
                for index, title in enumerate(titles)
                if not names[index]
            ]
        reader = csv.reader(io.StringIO(re.sub("[\u200b\ufeff]", "", text)), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            line, cells = reader.line_num, list(map(str.strip, cells))
            if line <= header_line or not any(cells) or (cells[0][:2].rstrip() == "#" and not any(cells[1:])):
                continue
            if len(cells) != width:
                if any(cells[width:]):
                    raise InputError(
                        f"{path}, line {line}: has {len(cells)} cells but the header has {width}; "
                        f"put quotes around a cell that contains {delimiter!r}"
                    )
                cells = (cells + [""] * width)[:width]
            may_be_header = not cells[required_index].isdigit() and normalize_name(cells[required_index]) in spellings
            if not (may_be_header and get_column_names(cells, columns) == names):
                rows[line] = {name: cells[index] for name, index in column_indices}
    return rows


def find_header(path: StrPath, text: str, columns: Mapping[str, Collection[str]], required: str) -> Layout:
    """Return the delimiter of `text`, and the line number and cells of the header that names `required`."""
    candidates = []
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for _, cells in zip(range(HEADER_SEARCH_ROWS), reader, strict=False):
            names = get_column_names(cells, columns)
            if required in names:
                candidates.append((-sum(map(bool, names)), reader.line_num, -len(cells), delimiter, cells))
    if not candidates:
        first_row = next((line.strip() for line in text.splitlines() if line.strip()), None)
        detail = "the file is empty" if first_row is None else f"its first row is {first_row[:80]!r}"
        raise InputError(f"{path}: has no header with a column named '{required}' ({detail})")
    # A title row may be "Images", so prefer the row that names the most columns.
    _, line, _, delimiter, cells = min(candidates, key=lambda row: row[:3])
    return delimiter, line, cells


def get_column_names(cells: list[str], columns: Mapping[str, Collection[str]]) -> list[str | None]:
    """Return the key of `columns` that each of the header `cells` maps to, or None."""
    normalized_cells = [normalize_name(cell) for cell in cells]
    # A column's canonical name takes precedence over its aliases.
    aliases = {alias: name for name, names in columns.items() if name not in normalized_cells for alias in names}
    return [cell if cell in columns else aliases.get(cell) for cell in normalized_cells]
