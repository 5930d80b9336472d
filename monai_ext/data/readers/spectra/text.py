"""Read a single spectrum from delimited text. This module detects the layout, and pandas parses the rows."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.data.readers.tables import DELIMITERS, HEADER_SEARCH_ROWS, read_list_text
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

__all__ = ["TextSpectrum"]

HEAD_CHARACTERS, MAX_LINES = 2**16, 2**23
_NUMBER = r"[-+]?(?:\d++[.]?\d*+|[.]\d++)(?:[eE][-+]?\d+)?"
# Per column: a pattern that finds candidate header cells, and one that selects among several candidates.
_COLUMN_PATTERNS = {
    "m/z": (r"(?i)m\W?z|mass|^(?:da|th|amu)$", r"(?i).*m\W?z|mass"),
    "intensity": (r"(?i)intens|count|abund|signal", r"(?i)(?:abs\w*\W*)?(?:intens|count|abund|signal)[a-z.]*"),
}
_COMMENT = re.compile(r"```|#(?!N/A|[A-Z/0]+[!?])")  # excludes spreadsheet errors such as #DIV/0!
_MISSING_MZ_ROW = re.compile(rf"(?i)(?:nan|-?inf|n/?a|#N/A|#[A-Z/0]+[!?])\s*[,;|\s]\s*{_NUMBER}")
_GROUPED_INTEGER = r"[1-9]\d{0,2}(?:[.,]\d{3})+"
_GROUPED_NUMBER = re.compile(r"\d(?:,\d{3}\.|\.\d{3},)\d|\d[\xa0\u202f']\d{3}")
_THOUSANDS_ADVICE = "save it without thousands separators"
_UNIT = re.compile(r"[(\[][^()\[\]]*[)\]]")


class _Layout(NamedTuple):
    start: int  # index of the first data line
    delimiter: str | None  # None for any run of whitespace
    columns: list[int]  # indices of the m/z and intensity columns
    column_count: int


class TextSpectrum:
    """A text file of m/z values and intensities, optionally gzipped, with the interface of a one-pixel `ImzML`.

    The delimiter may be a comma, semicolon, tab, vertical bar or whitespace. Title rows, blank rows, ``#`` comments,
    quotes and decimal commas are accepted. The columns are m/z and intensity, in that order. If a header names both,
    the order is free and additional columns, such as a relative intensity, are ignored.
    """

    is_continuous, says_centroid, pixel_size, stated_size, polarity = True, None, None, None, None

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.coordinates = np.ones((1, 3), np.int64)
        text = read_list_text(path).replace('"', " ")
        head = _split_head(text)
        if (layout := _find_layout(path, head)) is None:
            first_row = next((line.strip() for line in head if line.strip()), None)
            actual = "the file is empty" if first_row is None else f"the first row is {first_row[:80]!r}"
            actual += _suggest_fix(first_row or "")
            raise InputError(f"{path}: not a spectrum: expected two columns of numbers, m/z and intensity ({actual})")
        body = "".join(text.split("\n", layout.start)[layout.start :]).removesuffix("\n")
        if body.count("\n") >= MAX_LINES:
            raise InputError(f"{path}: exceeds the limit of {MAX_LINES:,} lines for a spectrum")
        _check_thousands_separators(path, body, layout)
        values = _parse_regular_rows(body, layout)
        self._values = _parse_irregular_rows(path, body, layout, head[: layout.start]) if values is None else values
        mz, intensities = self._values
        if len(mz) > HEADER_SEARCH_ROWS and _is_monotonic(intensities) and not _is_monotonic(mz):
            raise InputError(f"{path}: the columns appear to be swapped; add a header that names m/z and intensity")

    def __len__(self) -> int:
        return 1

    def spectrum(self, index: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the m/z values and intensities, in file order."""
        mz, intensities = self._values[None][index].copy()
        return mz, intensities

    def intensities(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the intensities as float32 (spectra, points)."""
        return self._values[1:].astype(np.float32)[indices]

    def check_intact(self, intensities: np.ndarray) -> None:
        """Do nothing: a text file has no checksum."""

    def close(self) -> None:
        """Do nothing: the file is closed after parsing."""


def _suggest_fix(row: str) -> str:
    return f"; {_THOUSANDS_ADVICE}" if _GROUPED_NUMBER.search(row) else ""


def _check_thousands_separators(path: StrPath, body: str, layout: _Layout) -> None:
    """Reject a column such as 998, 999, 1.000, whose thousands separator would be read as a decimal separator."""
    if re.search(r"\d{4}|\.\d\d?\b", body[:HEAD_CHARACTERS]):
        return
    import pandas as pd

    rows = pd.Series(body.split("\n"), dtype=object).str.extract(_build_row_pattern(layout)).dropna()
    for _, cells in rows.items():
        cells = cells[cells.str.contains(r"^\s*\d")].str.strip()
        is_grouped, is_plain = cells.str.fullmatch(_GROUPED_INTEGER), cells.str.fullmatch(r"\d{1,3}")
        if is_grouped.any() and (is_grouped | is_plain).all() and (cells[is_plain].str.len() == 3).any():
            index = is_grouped.idxmax()
            raise InputError(
                f"{path}, line {layout.start + 1 + index}: {cells[index]!r} is ambiguous in a column of integers; "
                f"{_THOUSANDS_ADVICE}, or with equal numbers of decimals"
            )


def _parse_regular_rows(body: str, layout: _Layout) -> np.ndarray | None:
    """Return (2, points), or None unless every non-blank row is complete and has two finite numbers."""
    import pandas as pd

    with suppress(pd.errors.ParserError, pd.errors.EmptyDataError):
        table = pd.read_csv(
            io.StringIO(body),
            sep=layout.delimiter or r"\s+",
            decimal="," if layout.delimiter != "," and "," in body else ".",
            header=None,
            quoting=csv.QUOTE_NONE,
            low_memory=False,
        )
        if table.shape[1] == layout.column_count and not table[layout.column_count - 1].hasnans:
            values = np.array([table[column].to_numpy() for column in layout.columns])
            if all(table[column].dtype.kind in "iuf" for column in layout.columns) and np.isfinite(values).all():
                return values.astype(float)
    return None


def _parse_irregular_rows(path: StrPath, body: str, layout: _Layout, header_lines: list[str]) -> np.ndarray:
    """Return (2, points), skipping blank rows, comments and repeated headers. Any other invalid row raises."""
    import pandas as pd

    lines = pd.Series(body.split("\n"), dtype=object)
    lines.index += layout.start + 1
    cells = lines.str.extract(_build_row_pattern(layout))
    mz, intensities = (cells[f"column{column}"].str.strip() for column in layout.columns)
    pairs = (mz + intensities).dropna().astype(object)
    pairs = pairs[pairs.str.fullmatch(r"[-+\d.,eE\s]+").astype(bool)]
    has_comma = pairs.str.contains(",")
    if has_comma.any() and pairs.str.contains(".", regex=False).any():
        raise InputError(
            f"{path}, line {has_comma.idxmax()}: {lines[has_comma.idxmax()][:60]!r} contains a comma, but the file "
            f"also uses decimal points; {_THOUSANDS_ADVICE}"
        )
    columns = (column.str.replace(",", ".").str.extract(f"^({_NUMBER})$")[0] for column in (mz, intensities))
    values = np.array([column.to_numpy(float) for column in columns])
    is_valid = np.isfinite(values).all(0)
    ignored_rows = {"", *map(_strip_delimiters, header_lines)}
    for line_number, row in lines[~is_valid].map(_strip_delimiters).items():
        if row not in ignored_rows and not _COMMENT.match(row):
            raise InputError(
                f"{path}, line {line_number}: expected m/z and intensity, got {row[:60]!r}{_suggest_fix(row)}"
            )
    if not is_valid.any():
        raise InputError(f"{path}: has a header but no data rows")
    return values[:, is_valid]


def _build_row_pattern(layout: _Layout) -> str:
    """Return a regex for a row of `column_count` cells and any number of empty ones. It captures the used cells."""
    delimiter = re.escape(layout.delimiter or " \t")
    cell, separator = (f"[^{delimiter}]*+", delimiter) if layout.delimiter else (r"[^ \t]++", r"[ \t]++")
    cells = [f"(?P<column{index}>{cell})" if index in layout.columns else cell for index in range(layout.column_count)]
    # Writers omit trailing tabs, so the cells after the last used one are optional.
    required_count = max(layout.columns) + 1 if layout.delimiter == "\t" else layout.column_count
    optional = f"(?:{separator}{cell}){{0,{layout.column_count - required_count}}}"
    indent = "" if layout.delimiter else r"[ \t]*+"
    return rf"^{indent}{separator.join(cells[:required_count])}{optional}[ \t{delimiter}]*+$"


def is_spectrum_text(text: str) -> bool:
    """Return whether `text` is the beginning of a spectrum file."""
    head = _split_head(text.replace('"', " "))
    with suppress(InputError):
        if layout := _find_layout("", head):
            rows = (line.split(layout.delimiter) for line in head[layout.start :])
            return any(
                len(row) >= layout.column_count and _are_numbers([row[column] for column in layout.columns])
                for row in rows
            )
    return False


def _split_head(text: str) -> list[str]:
    return text[:HEAD_CHARACTERS].split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS]


def _find_layout(path: StrPath, head: list[str]) -> _Layout | None:
    """Use the last header above the data if it has extra or reordered columns, and the first data row otherwise."""
    header = None
    for index, line in enumerate(head):
        if not re.match(rf"{_NUMBER}(?:\s*[,;|\t]|\s+{_NUMBER}$)", _strip_delimiters(line)):
            header = _parse_header(path, head, index) or header
            continue
        # Below a header, a row with a digit is data: a corrupt row must not be skipped as a title.
        rows_below_header = range(header.start if header else index, index)
        start = next((row for row in rows_below_header if re.search(r"\d", head[row])), index)
        while not header and start and _MISSING_MZ_ROW.fullmatch(head[start - 1].strip()):
            start -= 1
        if header and (header.columns, header.column_count) != ([0, 1], 2):
            return header._replace(start=start)
        for delimiter in (";", "\t", "|", ",", None):
            cells = line.split(delimiter)
            columns = [column for column, cell in enumerate(cells) if cell.strip()]
            if len(columns) == 2 and _are_numbers([cells[column] for column in columns]):
                if delimiter == "\t":  # columns may be aligned with a varying number of tabs
                    return _Layout(start, None, [0, 1], 2)
                return _Layout(start, delimiter, columns, columns[1] + 1)
        break
    return header


def _parse_header(path: StrPath, head: list[str], index: int) -> _Layout | None:
    """Return the layout that line `index` defines, or None if it does not name both columns."""
    for delimiter in (*DELIMITERS, None):
        cells, next_row = head[index].split(delimiter), "".join(head[index + 1 : index + 2]).split()
        if len(cells) < 2 or any(_are_numbers([cell]) for cell in cells):  # a title, such as "Mass range,800"
            continue
        # Titles contain spaces too, so a space-delimited header must match the numeric row below it.
        if not (delimiter or (len(next_row) == len(cells) and _are_numbers(next_row))):
            continue
        matches = {name: _match_columns(cells, *patterns) for name, patterns in _COLUMN_PATTERNS.items()}
        if not all(matches.values()) or matches["m/z"] == matches["intensity"]:
            continue
        for name, columns in matches.items():
            if len(columns) > 1:
                candidates = " and ".join(repr(cells[column].strip()) for column in columns[:2])
                raise InputError(
                    f"{path}, line {index + 1}: both {candidates} could be the {name} column; rename one to {name!r}"
                )
        column_count = 1 + max(column for column, cell in enumerate(cells) if cell.strip())
        return _Layout(index + 1, delimiter, [columns[0] for columns in matches.values()], column_count)
    return None


def _match_columns(cells: list[str], loose_pattern: str, exact_pattern: str) -> list[int]:
    """Return the indices of the best-matching cells. A cell of over two words, excluding its unit, is a title."""
    names = [_UNIT.sub("", cell).strip() for cell in cells]
    matches = [
        index
        for index, name in enumerate(names)
        if re.search(loose_pattern, name) or re.search(loose_pattern, cells[index])
        if len(name.split()) <= 2 and not re.search(r"(?i)noise|scan", name)
    ]
    matches = [index for index in matches if re.fullmatch(exact_pattern, names[index])] or matches
    matches = [index for index in matches if not re.search(r"(?i)rel|norm|%", cells[index])] or matches
    return [index for index in matches if re.search(r"(?i)m\W?z", names[index])] or matches


def _are_numbers(cells: list[str]) -> bool:
    return all(re.fullmatch(_NUMBER, cell.strip().replace(",", ".")) for cell in cells)


def _strip_delimiters(line: str) -> str:
    return line.strip(" ,;|\t")


def _is_monotonic(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())
