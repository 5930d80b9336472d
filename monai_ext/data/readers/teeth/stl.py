"""Read STL files. For binary files, this is three to five times as fast as trimesh."""

import re
from pathlib import Path

import numpy as np

from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.readers.teeth.parsing import MAX_FACES, check_counts, parse_numbers
from monai_ext.ops.points.triangles import find_first_occurrences

HEADER_BYTES, MAX_PADDING = 84, 4096
FACE_DTYPE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", 9), ("attribute", "<u2")])


def read_stl(path: Path) -> Mesh:
    """Read an ASCII or binary STL file, and weld duplicate vertices in order of first occurrence."""
    with path.open("rb") as file:
        head, body_size = file.read(HEADER_BYTES + FACE_DTYPE.itemsize), path.stat().st_size - HEADER_BYTES
    # Some writers store a count of 0.
    face_count = int.from_bytes(head[80:HEADER_BYTES], "little") or body_size // FACE_DTYPE.itemsize
    if face_count >= 0 and 0 <= body_size - FACE_DTYPE.itemsize * face_count < MAX_PADDING:
        check_counts(0, face_count)
        corners = np.fromfile(path, FACE_DTYPE, face_count, offset=HEADER_BYTES)["corners"].reshape(-1, 3)
    elif b"\0" in head or b"solid" not in head.lower():
        declared = f"{face_count:,} triangles" + (f" (the limit is {MAX_FACES:,})" if face_count > MAX_FACES else "")
        raise ValueError(f"header declares {declared}, but the file has {body_size + HEADER_BYTES:,} bytes")
    else:
        corners = _parse_ascii_corners(path.read_bytes().lower())
    if not len(corners):
        raise ValueError("file has no triangles")
    first = find_first_occurrences(corners)
    distinct, welded_index = np.flatnonzero(first == np.arange(len(first))), np.empty_like(first)
    welded_index[distinct] = np.arange(len(distinct))
    return Mesh(corners.take(distinct, 0).astype(np.float64), welded_index[first].reshape(-1, 3))


def _parse_ascii_corners(text: bytes) -> np.ndarray:
    if b"endsolid" not in text[-1024:]:
        raise ValueError("file is truncated: missing endsolid")
    loops = re.findall(rb"loop\s+vertex([^l]*)", text)  # each match ends at the "l" of "endloop"
    corners = parse_numbers(b"".join(loops).replace(b"vertex", b"").replace(b"end", b"").replace(b",", b"."))
    if len(corners) != 9 * len(loops) or len(loops) != text.count(b"endloop"):
        raise ValueError("a facet does not have three vertices")
    return corners.reshape(-1, 3)
