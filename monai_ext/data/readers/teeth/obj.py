"""Read OBJ files.

This parser is kept because the libraries give wrong results, and labels depend on the vertex order. Even with
``maintain_order``, trimesh 5.3 drops trailing unreferenced vertices if faces have normals, and repeats all vertices for
each ``usemtl``. meshio 5.3 rejects files with unequal numbers of normals and vertices. Both misread relative indices.
"""

import re
from pathlib import Path

import numpy as np

from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.readers.teeth.parsing import (
    check_counts,
    convert_colors,
    parse_columns,
    parse_numbers,
    read_normalized_text,
)


def read_obj(path: Path) -> Mesh:
    """Read the vertices, vertex colors and polygons of an OBJ file."""
    text = b"\n" + read_normalized_text(path).replace(b"\\\n", b" ")
    rows, polygons = (re.findall(rb"\n *" + keyword + rb" ([^\n#]*)", text) for keyword in (b"v", b"f"))
    check_counts(len(rows), len(polygons))
    if not rows:
        raise ValueError("file has no vertices")
    has_colors = all(len(row.split()) >= 6 for row in rows)
    table = parse_columns(rows, range(6 if has_colors else 3))
    if len(table) < len(rows):
        raise ValueError(f"{len(rows) - len(table)} vertices have no coordinates")
    mesh = Mesh(table[:, :3].copy(), vertex_arrays={"rgb": convert_colors(table[:, 3:])} if has_colors else {})
    if polygons:
        # Indices are 1-based, so 0 can terminate each polygon.
        corners = parse_numbers(re.sub(rb"/\S*", b"", b" 0 ".join(polygons) + b" 0"), np.int64)
        sizes = np.diff(np.flatnonzero(corners == 0), prepend=-1) - 1
        if len(sizes) != len(polygons) or sizes.min() < 3:
            raise ValueError("a face is truncated, or has the invalid vertex index 0")
        corners = corners[corners != 0]
        if corners.min() < 0:  # relative to the last vertex before the face
            is_vertex = np.array(re.findall(rb"\n *([vf]) ", text)) == b"v"
            corners = np.where(corners < 0, is_vertex.cumsum()[~is_vertex].repeat(sizes) + corners + 1, corners)
        mesh.add_polygons(corners - 1, sizes, {})
    return mesh
