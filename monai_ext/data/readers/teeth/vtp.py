"""Read VTK XML PolyData files without VTK, whose installation takes 500 MB."""

import base64
import lzma
import re
import zlib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.readers.teeth.parsing import add_array, check_counts, parse_numbers

DECOMPRESSORS: dict[str, Any] = {
    "vtkZLibDataCompressor": zlib.decompressobj,
    "vtkLZMADataCompressor": lzma.LZMADecompressor,
}
MAX_BYTES, MAX_BYTES_PER_ELEMENT = 2**30, 1024  # limits on the total decompressed size of the arrays
NUMBER_TYPE = re.compile(r"U?Int(8|16|32|64)|Float(32|64)")


def read_vtp(path: Path) -> Mesh:
    """Read the points, polygons, triangle strips and numeric arrays of an ASCII, binary or appended VTP file."""
    content = path.read_bytes()
    appended = re.search(rb"<AppendedData([^>]*)>[^_]*_?", content)
    head = content[: appended.start()] + b"</VTKFile>" if appended else content
    if b"<!DOCTYPE" in head or b"<VTKFile" not in head:
        raise ValueError("expected a VTKFile XML element and no DOCTYPE")
    try:
        root = ElementTree.fromstring(head)
    except ElementTree.ParseError as error:
        raise ValueError(f"XML is truncated or corrupt: {error}") from error
    pieces = root.findall("PolyData/Piece")
    if len(pieces) != 1:
        raise ValueError(f"expected 1 PolyData Piece element, got {len(pieces)}")
    piece = pieces[0]
    point_count, vertex_cell_count, line_count, polygon_count, strip_count = (
        int(piece.get(f"NumberOf{cell_type}", 0)) for cell_type in ("Points", "Verts", "Lines", "Polys", "Strips")
    )
    check_counts(point_count, polygon_count + strip_count)
    byte_budget = min(MAX_BYTES, 2**20 + MAX_BYTES_PER_ELEMENT * (point_count + polygon_count + strip_count))
    tail = memoryview(content)[appended.end() if appended else len(content) :]
    reader = _ArrayReader(root, tail, appended is not None and b"raw" in appended[1], byte_budget)
    mesh = Mesh(reader.read_array(piece.findall("Points/DataArray")[0]).reshape(point_count, 3).astype(np.float64))
    mesh.vertex_arrays = reader.read_section(piece, "PointData")
    # Cell arrays are ordered: vertex cells, lines, polygons, strips.
    values, start = reader.read_section(piece, "CellData"), vertex_cell_count + line_count
    for section, count, add_cells in (
        ("Polys", polygon_count, mesh.add_polygons),
        ("Strips", strip_count, mesh.add_strips),
    ):
        if count:
            if any(len(rows) < start + count for rows in values.values()):
                raise ValueError(f"a CellData array is truncated: expected at least {start + count:,} rows")
            cells = reader.read_section(piece, section)
            sizes = np.diff(cells["offsets"].astype(np.int64, copy=False), prepend=0).reshape(count)
            cell_arrays = {name: rows[start : start + count] for name, rows in values.items()}
            add_cells(cells["connectivity"], sizes, cell_arrays)
            start += count
    return mesh


class _ArrayReader:
    def __init__(self, root: ElementTree.Element, appended: memoryview, is_raw: bool, byte_budget: int) -> None:
        self.appended, self.is_raw, self.byte_budget = appended, is_raw, byte_budget
        self.byte_order = ">" if root.get("byte_order") == "BigEndian" else "<"
        self.header_dtype = np.dtype(self.byte_order + ("u8" if root.get("header_type") == "UInt64" else "u4"))
        self.compressor = root.get("compressor")
        if self.compressor and self.compressor not in DECOMPRESSORS:
            raise ValueError(
                f"unsupported compressor {self.compressor}; save the file with zlib or without compression"
            )

    def read_section(self, piece: ElementTree.Element, section: str) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for element in piece.findall(f"{section}/DataArray"):
            if NUMBER_TYPE.fullmatch(element.get("type", "")):
                add_array(arrays, element.get("Name", ""), self.read_array(element))
        return arrays

    def read_array(self, element: ElementTree.Element) -> np.ndarray:
        dtype = np.dtype(element.get("type", "").lower())
        if element.get("format") == "ascii":
            values = parse_numbers(element.text or "", dtype)
        else:
            if element.get("format") == "appended":
                content = self._decode_stream(self.appended[int(element.get("offset", 0)) :], self.is_raw)
            else:
                content = self._decode_stream(memoryview("".join((element.text or "").split()).encode()), False)
            values = np.frombuffer(content, self.byte_order + dtype.str[1:]).astype(dtype, copy=False)
        component_count = int(element.get("NumberOfComponents") or 1)
        return values if component_count == 1 else values.reshape(-1, component_count)

    def _consume_budget(self, size: int) -> None:
        self.byte_budget -= size
        if self.byte_budget < 0:
            raise ValueError(f"arrays exceed the limit of {MAX_BYTES_PER_ELEMENT} bytes per point and face, or 1 GiB")

    def _decode_stream(self, stream: memoryview, is_raw: bool) -> bytearray:
        def read_chunk(source: memoryview, size: int) -> tuple[bytes, memoryview]:
            encoded_size = size if is_raw else -(-size // 3) * 4
            self._consume_budget(size)
            if encoded_size > len(source):
                raise ValueError(f"array is truncated: expected {encoded_size:,} bytes, got {len(source):,}")
            content = bytes(source[:encoded_size]) if is_raw else base64.b64decode(source[:encoded_size])
            return content[:size], source[encoded_size:]

        word_size = self.header_dtype.itemsize
        first, rest = read_chunk(stream, word_size)
        count = int(np.frombuffer(first, self.header_dtype)[0])
        if not self.compressor:  # VTK base64-encodes the size with the data; some writers encode it separately
            if not is_raw and b"=" in bytes(stream[: len(stream) - len(rest)]):
                return bytearray(read_chunk(rest, count)[0])
            return bytearray(read_chunk(stream, word_size + count)[0][word_size:])
        header, rest = read_chunk(stream, word_size * (3 + count))
        _, block_size, _, *sizes = np.frombuffer(header, self.header_dtype).tolist()
        self._consume_budget(max(1, block_size) * count)
        compressed, ends = read_chunk(rest, sum(sizes))[0], np.cumsum(sizes).tolist()
        blocks = (compressed[end - size : end] for end, size in zip(ends, sizes, strict=True))
        return bytearray().join(
            DECOMPRESSORS[self.compressor]().decompress(block, max(1, block_size)) for block in blocks
        )
