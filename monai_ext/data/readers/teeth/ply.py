"""Read PLY files.

This parser is kept because the libraries give wrong results. trimesh 5.3 rejects or misreads binary files with mixed
polygon sizes, ignores triangle strips, reorders the faces of mixed ASCII polygons, and accepts truncated ASCII files.
meshio 5.3 fails on triangle strips and on binary faces with a label property. Both reject Latin-1 comments.
"""

import re
import struct
from pathlib import Path

import numpy as np

from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.readers.teeth.parsing import (
    MAX_FACES,
    MAX_HEADER_BYTES,
    check_counts,
    convert_colors,
    parse_numbers,
    stack_columns,
)

BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
TYPES |= {"double": "f8"} | {np.dtype(code).name: code for code in (*TYPES.values(), "f8", "i8", "u8")}
COLOR_PROPERTIES = (("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"), ("r", "g", "b"))
MAX_PADDING = 16  # some writers end a binary file with a line break

Properties = dict[str, list[np.dtype]]
"""By property name: the dtype of a scalar, or the dtypes of a list's length and items."""
Columns = tuple[dict[str, np.ndarray], dict[str, tuple[np.ndarray, np.ndarray]]]
"""An element's scalar properties by name, and its list properties by name as (items, lengths)."""


def read_ply(path: Path) -> Mesh:
    """Read the vertices, polygons, triangle strips and numeric properties of an ASCII or binary PLY file."""
    with path.open("rb") as file:
        header_bytes = file.read(MAX_HEADER_BYTES)
        end = re.search(rb"[\r\n]end_header *(?:\r\n?|\n)", header_bytes)
        if not end or not header_bytes.lstrip(b"\xef\xbb\xbf").lower().startswith(b"ply"):
            raise ValueError("missing PLY header")
        is_text, elements = _parse_header(header_bytes[: end.start()])
        file.seek(end.end())
        # ASCII data is converted to packed float64, so that the binary parser handles both formats.
        body = (parse_numbers(file.read()) if is_text else np.fromfile(file, np.uint8)).view(np.uint8)
    columns, start = {}, 0
    for name, (count, properties) in elements.items():
        if count and properties:
            parsed = {key: [np.dtype("f8")] * len(dtypes) for key, dtypes in properties.items()}
            columns[name], start = _read_element(body, start, count, parsed if is_text else properties)
            if is_text:
                _restore_integers(columns[name][0], properties)
    if len(body) - start > MAX_PADDING or (len(body) > start and is_text):
        raise ValueError("file has more data than its header declares")
    scalars = columns["vertex"][0]
    vertices = stack_columns([scalars.pop(axis) for axis in "xyz"], np.float64)
    mesh = Mesh(vertices, vertex_arrays=_merge_color_channels(scalars))
    if "face" in columns:
        mesh.add_polygons(*_get_vertex_indices(columns["face"]), _merge_color_channels(columns["face"][0]))
    if "tristrips" in columns:
        corners, sizes = _get_vertex_indices(columns["tristrips"])
        # A record holds several strips, each ended by -1, which an unsigned list stores as 2^32 - 1.
        corners = np.insert(corners.ravel().astype(np.int64).astype(np.int32), sizes.cumsum(), -1)
        ends = np.flatnonzero(corners == -1)
        records = np.searchsorted((sizes + 1).cumsum(), ends, "right")
        arrays = {name: rows[records] for name, rows in _merge_color_channels(columns["tristrips"][0]).items()}
        mesh.add_strips(corners[corners != -1], np.diff(ends, prepend=-1) - 1, arrays)
    return mesh


def _parse_header(header: bytes) -> tuple[bool, dict[str, tuple[int, Properties]]]:
    lines = [line.decode("latin-1").split() for line in header.splitlines()]  # comments may be in any encoding
    encoding = next((words[1] for words in lines if len(words) > 1 and words[0] == "format"), "")
    if encoding not in BYTE_ORDERS:
        raise ValueError(f"format must be one of {', '.join(BYTE_ORDERS)}, got {encoding!r}")
    elements: dict[str, tuple[int, Properties]] = {}
    properties: Properties = {}
    for words in lines:
        try:
            if words[:1] == ["element"]:
                elements[words[1]] = (int(words[2]), properties := {})
            elif words[:1] == ["property"]:
                dtypes = [
                    np.dtype(BYTE_ORDERS[encoding] + TYPES[word]) for word in words[1 + (words[1] == "list") : -1]
                ]
                if len(dtypes) != 1 + (words[1] == "list"):
                    raise ValueError
                properties[words[-1]] = dtypes
        except (LookupError, ValueError) as error:
            raise ValueError(f"invalid header line {' '.join(words)!r}") from error
    vertex_count, properties = elements.get("vertex", (0, {}))
    check_counts(vertex_count, elements.get("face", (0,))[0])
    if not all(0 <= count <= 3 * MAX_FACES for count, _ in elements.values()):
        raise ValueError(f"an element count is negative or exceeds the limit of {3 * MAX_FACES:,}")
    if not vertex_count or not {*"xyz"} <= properties.keys():
        raise ValueError("header declares no vertices with x, y and z")
    return encoding == "ascii", elements


def _read_element(body: np.ndarray, start: int, count: int, properties: Properties) -> tuple[Columns, int]:
    """Return an element's columns and end offset, as strided views if all records have the same list lengths."""
    if start + count * sum(dtypes[0].itemsize for dtypes in properties.values()) > len(body):
        raise ValueError(f"file is truncated: expected {count:,} records, got {len(body) - start:,} bytes")
    lengths = _read_list_lengths(body, start, 1, properties)
    offsets, sizes = _compute_record_layout(properties, lengths, 1)
    if (end := start + count * int(sizes[0])) <= len(body):

        def view_column(dtype: np.dtype, offset: int, width: int = 1) -> np.ndarray:
            return np.ndarray((count, width), dtype, body.data, start + offset, (sizes[0], dtype.itemsize))

        scalars = {name: view_column(dtypes[0], offsets[name][0])[:, 0] for name, dtypes in properties.items()}
        if all((scalars.pop(name) == int(length[0])).all() for name, length in lengths.items()):
            lists = {}
            for name, length in lengths.items():
                dtype, item = properties[name]
                items = view_column(item, offsets[name][0] + dtype.itemsize, length[0])
                lists[name] = items, np.broadcast_to(length, count)
            return (scalars, lists), end
    return _read_ragged_element(body, start, count, properties)


def _read_ragged_element(body: np.ndarray, start: int, count: int, properties: Properties) -> tuple[Columns, int]:
    def gather_values(dtype: np.dtype, positions: np.ndarray) -> np.ndarray:
        return np.ndarray(len(body) - dtype.itemsize + 1, dtype, body.data, strides=(1,))[positions]

    lengths = _read_list_lengths(body, start, count, properties)
    offsets, sizes = _compute_record_layout(properties, lengths, count)
    records, scalars, lists = start + sizes.cumsum() - sizes, {}, {}
    for name, (dtype, *item_dtypes) in properties.items():
        positions = records + offsets[name]
        if item_dtypes:
            length, step = lengths[name], item_dtypes[0].itemsize
            list_offsets = (positions + dtype.itemsize - step * (length.cumsum() - length)).repeat(length)
            lists[name] = gather_values(item_dtypes[0], list_offsets + step * np.arange(len(list_offsets))), length
        else:
            scalars[name] = gather_values(dtype, positions)
    return (scalars, lists), start + int(sizes.sum())


def _read_list_lengths(body: np.ndarray, start: int, count: int, properties: Properties) -> dict[str, np.ndarray]:
    """Return the list lengths of `count` records, read sequentially because each determines the next offset."""
    steps, lengths, scalar_bytes = [], {}, 0
    for name, (dtype, *item) in properties.items():
        if item:
            values: list[int] = []
            unpack = struct.Struct(dtype.byteorder.replace("|", "=") + dtype.char).unpack_from
            steps.append((scalar_bytes, unpack, dtype.itemsize, item[0].itemsize, values.append))
            lengths[name], scalar_bytes = values, 0
        else:
            scalar_bytes += dtype.itemsize
    position, data = start, body.data
    try:
        for _ in range(count):
            for skipped_bytes, unpack, size, item_size, append_length in steps:
                append_length(length := int(unpack(data, position + skipped_bytes)[0]))
                position += skipped_bytes + size + item_size * abs(length)
            position += scalar_bytes
    except (struct.error, OverflowError):
        position = len(body) + 1
    if position > len(body) or any(min(values) < 0 for values in lengths.values()):
        raise ValueError("file is truncated or does not match its header")
    return {name: np.array(values) for name, values in lengths.items()}


def _compute_record_layout(
    properties: Properties, lengths: dict, count: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return each property's byte offset within each record, and the record sizes."""
    offsets, sizes = {}, np.zeros(count, np.int64)
    for name, dtypes in properties.items():
        offsets[name], sizes = sizes, sizes + dtypes[0].itemsize + dtypes[-1].itemsize * lengths.get(name, 0)
    return offsets, sizes


def _restore_integers(scalars: dict[str, np.ndarray], properties: Properties) -> None:
    """Convert the parsed text of integer properties to integers, so that a color of 1 is not taken as 1.0."""
    for name, values in scalars.items():
        if properties[name][0].kind in "iu" and (np.abs(values) < 2**53).all() and (values == values.round()).all():
            scalars[name] = values.astype(np.int64)


def _get_vertex_indices(element: Columns) -> tuple[np.ndarray, np.ndarray]:
    for name, corners in element[1].items():
        if name.startswith("vertex_ind"):
            return corners
    raise ValueError("face element has no vertex_indices property")


def _merge_color_channels(scalars: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for names in COLOR_PROPERTIES:
        if "rgb" not in scalars and set(names) <= scalars.keys():
            scalars["rgb"] = convert_colors(np.stack([scalars.pop(name) for name in names], 1))
    return scalars
