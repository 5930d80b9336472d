"""Read legacy VTK files. meshio 5.3 rejects POLYDATA, which is what 3D Slicer writes, and string arrays."""

import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.readers.teeth.parsing import add_array, check_counts, convert_colors, parse_numbers

TYPES = {"char": "i1", "signed_char": "i1", "short": "i2", "int": "i4", "long": "i8", "float": "f4", "double": "f8"}
TYPES |= {f"unsigned_{name}": f"u{TYPES[name][1]}" for name in ("char", "short", "int", "long")}
TYPES |= {f"vtktype{name}": np.dtype(name).str[1:] for name in ("int32", "uint32", "int64", "uint64")}
TYPES |= {"vtkidtype": "i4", "bit": "u1"}
# In the order of the rows of the cell arrays.
CELL_SECTIONS = ("VERTICES", "LINES", "POLYGONS", "TRIANGLE_STRIPS")
COMPONENT_COUNTS = {"VECTORS": 3, "NORMALS": 3, "TENSORS": 9, "TENSORS6": 6, "GLOBAL_IDS": 1, "PEDIGREE_IDS": 1}
POLYGON_CELL_TYPES, STRIP_CELL_TYPE = (5, 7, 9), 6
_LINE = re.compile(rb"\s*([^\r\n]*)\r?\n?")
_KEYWORD_LINE = re.compile(rb"\n[ \t]*(?![-+]?(?i:nan|inf)\b|[-+]?[\d.]+(?:[eE][-+]?\d+)?(?:\s|$))\S")

Cells = tuple[np.ndarray, np.ndarray]
"""The vertex indices of all cells, and the size of each cell."""


def read_vtk(path: Path) -> Mesh:
    """Read the points, polygons, strips and numeric arrays of ASCII or binary POLYDATA or UNSTRUCTURED_GRID."""
    parser = _Parser(path.read_bytes())
    points, cell_types, cells = None, None, {}
    arrays: dict[str, dict[str, np.ndarray]] = {"": {}, "POINT_DATA": {}, "CELL_DATA": {}}
    section, row_count = "", 0
    while words := parser.read_words():
        keyword = words[0].upper()
        if keyword == "POINTS":
            check_counts(int(words[1]), 0)
            points = parser.read_array(words[2], int(words[1]), 3)
        elif keyword in (*CELL_SECTIONS, "CELLS"):
            cells[keyword] = parser.read_cells(int(words[1]), int(words[2]))
        elif keyword == "CELL_TYPES":
            cell_types = parser.read_array("int", int(words[1]))
        elif keyword in arrays:
            section, row_count = keyword, int(words[1])
        else:
            for name, values in parser.read_attribute(words, row_count):
                add_array(arrays[section], unquote(name), values)
    if points is None:
        raise ValueError("file has no POINTS section")
    point_arrays = {name: rows for name, rows in arrays["POINT_DATA"].items() if len(rows) == len(points)}
    mesh = Mesh(points.astype(np.float64), vertex_arrays=point_arrays)
    if "CELLS" in cells:
        if cell_types is None or len(cell_types) != len(cells["CELLS"][1]):
            raise ValueError("file is truncated: expected a type for each cell")
        if (cell_types > max(POLYGON_CELL_TYPES)).any():
            raise ValueError(f"expected a surface, got volume or nonlinear cells of the type {cell_types.max()}")
        _add_cells(mesh, cells["CELLS"], cell_types, arrays["CELL_DATA"])
    elif parts := [
        (cells[name], code) for name, code in zip(CELL_SECTIONS, (1, 4, 7, 6), strict=True) if name in cells
    ]:
        corners, sizes = (np.concatenate([part[index] for part, _ in parts]) for index in range(2))
        cell_types = np.concatenate([np.full(len(part[1]), code) for part, code in parts])
        _add_cells(mesh, (corners, sizes), cell_types, arrays["CELL_DATA"])
    return mesh


def _add_cells(mesh: Mesh, cells: Cells, cell_types: np.ndarray, arrays: dict[str, np.ndarray]) -> None:
    corners, sizes = cells
    if any(len(rows) != len(sizes) for rows in arrays.values()):
        raise ValueError(f"a CELL_DATA array does not have one row for each of the {len(sizes):,} cells")
    for is_selected, add_faces in (
        (np.isin(cell_types, POLYGON_CELL_TYPES), mesh.add_polygons),
        (cell_types == STRIP_CELL_TYPE, mesh.add_strips),
    ):
        if is_selected.any():
            selected_arrays = {name: rows[is_selected] for name, rows in arrays.items()}
            add_faces(corners[is_selected.repeat(sizes)], sizes[is_selected], selected_arrays)


class _Parser:
    def __init__(self, content: bytes) -> None:
        header = re.match(rb"(?i)\W*vtk DataFile Version\s*(\d+).*\n.*\n\s*(ASCII|BINARY)\s+DATASET\s+(\w+)", content)
        if not header:
            raise ValueError("missing legacy VTK header")
        if header[3].upper() not in (b"POLYDATA", b"UNSTRUCTURED_GRID"):
            raise ValueError(f"expected the DATASET POLYDATA or UNSTRUCTURED_GRID, got {header[3].decode()}")
        self.content, self.position = content, header.end()
        self.has_offsets, self.is_binary = int(header[1]) >= 5, header[2].upper() == b"BINARY"

    def read_words(self) -> list[str]:
        """Return the words of the next line that is not blank; none at the end of the file."""
        line = _LINE.match(self.content, self.position)
        assert line  # the pattern matches an empty string
        self.position = line.end()
        return line[1].decode("latin-1").split()

    def read_array(self, type_name: str, row_count: int, component_count: int = 1) -> np.ndarray:
        count, type_name = row_count * component_count, type_name.lower()
        if type_name not in TYPES or count < 0:
            raise ValueError(f"unsupported array of {count:,} values of the type {type_name!r}")
        dtype = np.dtype(TYPES[type_name])
        if self.is_binary:
            content = self._read_bytes(-(-count // 8) if type_name == "bit" else count * dtype.itemsize)
            values = np.frombuffer(content, dtype.newbyteorder(">")).astype(dtype)
            values = np.unpackbits(values, count=count) if type_name == "bit" else values
        else:
            next_line = _KEYWORD_LINE.search(self.content, self.position - 1)
            text = self._read_bytes(max((next_line.start() if next_line else len(self.content)) - self.position, 0))
            values = parse_numbers(text, np.float64 if dtype.kind == "f" else dtype) if count else np.zeros(0, dtype)
            if len(values) != count:
                raise ValueError(f"array is truncated or corrupt: expected {count:,} values, got {len(values):,}")
        self._skip_metadata(component_count)
        return values if component_count == 1 else values.reshape(row_count, component_count)

    def read_cells(self, count: int, size: int) -> Cells:
        check_counts(0, count)
        if self.has_offsets and count:
            offsets = self.read_array(self.read_words()[1], count).astype(np.int64)
            corners, sizes = self.read_array(self.read_words()[1], size), np.diff(offsets)
            if sizes.sum() != size or (sizes < 0).any():
                raise ValueError("cell offsets do not match the connectivity")
            return corners, sizes
        # Before version 5, each cell is its size followed by its vertex indices.
        values = self.read_array("int", size)
        if size == 4 * count and (values[::4] == 3).all():
            starts = np.arange(0, size, 4)
        else:
            starts, position = np.empty(min(count, size), np.int64), 0
            for index in range(count):
                if position >= size or values[position] < 0:
                    raise ValueError("cell list is truncated or corrupt")
                starts[index], position = position, position + int(values[position]) + 1
            if position != size:
                raise ValueError("cell list is truncated or corrupt")
        return np.delete(values, starts), values[starts].astype(np.int64)

    def read_attribute(self, words: list[str], row_count: int) -> list[tuple[str, np.ndarray]]:
        """Return the names and values of the arrays in the section that starts with `words`."""
        keyword, color_type = words[0].upper(), "unsigned_char" if self.is_binary else "float"
        if keyword == "FIELD":
            return [array for _ in range(int(words[2])) for array in self._read_field_array()]
        if keyword == "LOOKUP_TABLE":
            self.read_array(color_type, int(words[2]), 4)
            return []
        if keyword == "COLOR_SCALARS":
            return [(words[1], convert_colors(self.read_array(color_type, row_count, int(words[2]))))]
        if keyword == "TEXTURE_COORDINATES":
            return [(words[1], self.read_array(words[3], row_count, int(words[2])))]
        if keyword == "SCALARS":
            self._skip_pattern(rb"(?i)\s*LOOKUP_TABLE[ \t]+\S+[ \t]*\r?\n")
            return [(words[1], self.read_array(words[2], row_count, int(words[3]) if words[3:] else 1))]
        if keyword in COMPONENT_COUNTS:
            return [(words[1], self.read_array(words[2], row_count, COMPONENT_COUNTS[keyword]))]
        raise ValueError(f"unknown section {words[0][:40]!r}")

    def _read_field_array(self) -> list[tuple[str, np.ndarray]]:
        if (words := self.read_words()) == ["NULL_ARRAY"]:
            return []
        if len(words) != 4:
            raise ValueError("FIELD section is truncated or corrupt")
        component_count, row_count = int(words[1]), int(words[2])
        if words[3] not in ("string", "utf8_string"):
            return [(words[0], self.read_array(words[3], row_count, component_count))]
        for _ in range(row_count * component_count):
            if self.is_binary:  # the first two bits of the length give its own size
                first = self._read_bytes(1)[0]
                length = bytes([first & 0x3F]) + self._read_bytes((7, 3, 1, 0)[first >> 6])
                self._read_bytes(int.from_bytes(length))
            elif not self._skip_pattern(rb".*\n"):
                raise ValueError("string array is truncated")
        self._skip_metadata(component_count)
        return []

    def _read_bytes(self, size: int) -> bytes:
        if size > (available := len(self.content) - self.position):
            raise ValueError(f"file is truncated: expected {size:,} more bytes, got {available:,}")
        self.position += size
        return self.content[self.position - size : self.position]

    def _skip_metadata(self, component_count: int) -> None:
        """Skip an array's METADATA, which ends with a blank line. A component's name may be blank too."""
        if self._skip_pattern(rb"\s*METADATA[ \t]*\r?\n"):
            self._skip_pattern(rb"COMPONENT_NAMES.*\n(?:.*\n){%d}" % component_count)
            self._skip_pattern(rb"(?:[ \t]*\S.*\n)*")

    def _skip_pattern(self, pattern: bytes) -> bool:
        if match := re.compile(pattern).match(self.content, self.position):
            self.position = match.end()
        return match is not None
