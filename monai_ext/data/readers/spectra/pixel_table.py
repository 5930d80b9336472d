"""Detect the layout of a pixel table, and read its columns into a DataFrame."""

import csv
import io
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from monai_ext.data.readers.tables import (
    DELIMITERS,
    HEADER_SEARCH_ROWS,
    Layout,
    find_header,
    get_column_names,
    read_list_text,
    read_table,
)
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import normalize_name

if TYPE_CHECKING:
    import pandas as pd

_SUFFIXES = ("values", "value", "coord", "coordinate", "position", "pos", "px", "pixel", "pixels", "index")
POSITION_COLUMNS = {
    axis: (f"position{axis}", f"pixel{axis}", *(axis + suffix for suffix in _SUFFIXES)) for axis in "xyz"
}


def find_table_layout(path: StrPath, text: str) -> Layout:
    """Detect the layout from the first rows. Without a header, the columns are named x, y, 3, 4 and so on."""
    with reading(path, "a table"):
        try:
            return _add_row_name_column(text, *find_header(path, text, POSITION_COLUMNS, "x"))
        except InputError:
            for delimiter in DELIMITERS:
                rows = _read_first_rows(text, delimiter)
                cells = next((cells for cells in rows if any(cells) and not cells[0].startswith("#")), [])
                if len(cells) > 2 and all(cell.strip().isdigit() for cell in cells[:2]):
                    return delimiter, 0, ["x", "y", *map(str, range(3, len(cells) + 1))]
            for header in _read_first_rows(text, " ")[:1]:
                if {"x", "y"} <= set(get_column_names(header, POSITION_COLUMNS)):
                    return _add_row_name_column(text, " ", 1, header)
            raise


def read_columns(path: StrPath, layout: Layout, roles: list[str | None]) -> "pd.DataFrame":
    """Return the columns that have a role, as categorical text, named by role and indexed by line number.

    pandas parses a table with one pixel on every line. It reports no line numbers and cannot skip comments or repeated
    headers, so any other table is passed to `read_table`, which also names the cause of a malformed row.

    Args:
        path: the table.
        layout: the result of `find_table_layout`.
        roles: for each header cell, ``x``, ``y``, ``z``, ``label``, ``patient`` or None.
    """
    import pandas as pd

    delimiter, header_line, header = layout
    names = list(map(normalize_name, header))
    indices = {role: index for index, role in enumerate(roles) if role}
    selected_names = [name for name, role in zip(names, roles, strict=True) if role]
    text = read_list_text(path).replace("\u200b", "").replace("\ufeff", "")
    body = "".join(text.split("\n", header_line)[header_line:]).rstrip("\n")
    with suppress(pd.errors.ParserError, pd.errors.EmptyDataError):
        table = pd.read_csv(
            io.StringIO(body), sep=delimiter, header=None, dtype=object, na_filter=False, skipinitialspace=True
        ).astype("category")  # with dtype="category", pandas would parse the label "01" as a number
        if (
            table.shape == (body.count("\n") + 1, len(header))
            and all(names.count(name) == 1 for name in selected_names)
            and table[indices["x"]].cat.categories.str.fullmatch(r"-?[\d.]+").all()
        ):
            table.index += header_line + 1
            return pd.DataFrame({role: table[index] for role, index in indices.items()})
    rows = read_table(path, dict.fromkeys(selected_names, ()), names[indices["x"]], layout)
    columns = {role: [row[names[index]] for row in rows.values()] for role, index in indices.items()}
    return pd.DataFrame(columns, list(rows), dtype="category")


def _read_first_rows(text: str, delimiter: str) -> list[list[str]]:
    return list(islice(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), HEADER_SEARCH_ROWS))


def _add_row_name_column(text: str, delimiter: str, header_line: int, header: list[str]) -> Layout:
    """Prepend an empty header cell if the rows start with a row name, as R's ``write.table`` writes them."""
    rows = [cells for cells in _read_first_rows(text, delimiter)[header_line:] if cells]
    has_extra_cell = delimiter.isspace() and all(len(cells) == len(header) + 1 and cells[-1] for cells in rows)
    # Two-word labels also add a cell, but then the first cell is x, which repeats or is unquoted.
    has_unique_names = bool(rows) and len({cells[0] for cells in rows}) == len(rows)
    is_r_format = delimiter == "\t" or text.startswith('"')
    return delimiter, header_line, ["", *header] if has_extra_cell and has_unique_names and is_r_format else header
