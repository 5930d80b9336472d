"""Size limits and array parsing, shared by the mesh readers."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

MAX_VERTICES = 5_000_000
MAX_FACES = 2 * MAX_VERTICES
MAX_HEADER_BYTES = 2**16
BLOCK_ROWS = 2**14  # fits in the CPU cache


def check_counts(vertex_count: int, face_count: int) -> None:
    """Raise `ValueError` if a count is negative or exceeds its limit; call it before allocating the arrays."""
    if not (0 <= vertex_count <= MAX_VERTICES and 0 <= face_count <= MAX_FACES):
        raise ValueError(
            f"got {vertex_count:,} vertices and {face_count:,} faces; the limits are {MAX_VERTICES:,} and {MAX_FACES:,}"
        )


def read_normalized_text(path: Path) -> bytes:
    """Read a text file without its byte order mark, with LF line endings and with spaces for tabs."""
    text = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    if b"\0" in text[:MAX_HEADER_BYTES]:
        raise ValueError("expected ASCII or UTF-8 text, got NUL bytes")
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\t", b" ")


def parse_numbers(text: bytes | str, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Parse the whitespace-separated numbers in `text`."""
    try:
        return np.fromstring(text.strip(), dtype, sep=" ")
    except ValueError as error:
        raise ValueError(f"expected only {np.dtype(dtype)} values, got a non-numeric token") from error


def parse_columns(lines: Iterable[bytes], columns: Sequence[int]) -> np.ndarray:
    """Parse the whitespace-separated `columns` of `lines`."""
    try:
        return np.loadtxt(lines, usecols=columns, ndmin=2)
    except ValueError as error:
        raise ValueError(f"missing coordinate or truncated file: {error}") from error


def stack_columns(columns: Sequence[np.ndarray] | np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Stack `columns` into a 2D array. NumPy converts packed records much faster by column than by row."""
    table: np.ndarray = np.empty((len(columns[0]), len(columns)), dtype)
    for start in range(0, len(table), BLOCK_ROWS):
        for index, column in enumerate(columns):
            table[start : start + BLOCK_ROWS, index] = column[start : start + BLOCK_ROWS]
    return table


def convert_colors(colors: np.ndarray) -> np.ndarray:
    """Convert `colors` to uint8, from floating-point values in [0, 1] or [0, 255], or from 8- or 16-bit integers."""
    if colors.dtype == np.uint8:
        return colors
    maximum = np.nanmax(colors, initial=0)
    factor = 255 if colors.dtype.kind == "f" and maximum <= 1 else 1 if maximum < 256 else 1 / 257
    return np.nan_to_num(colors * float(factor)).round().clip(0, 255).astype(np.uint8)


def add_array(arrays: dict[str, np.ndarray], name: str, values: np.ndarray) -> None:
    """Add a VTK array to `arrays`. It is stored as ``rgb`` if its type or name marks it as colors."""
    if values.shape[1:] in ((3,), (4,)) and (values.dtype == np.uint8 or re.search("(?i)colou?r|rgb", name)):
        name, values = "rgb", convert_colors(values[:, :3])
    arrays[name] = values
