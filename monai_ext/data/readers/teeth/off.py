"""Read OFF files. trimesh 5.3 reorders mixed polygons and drops colors; meshio 5.3 rejects both."""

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


def read_off(path: Path) -> Mesh:
    """Read the vertices, polygons and colors of an ASCII OFF file. A face's color map index becomes its ``label``."""
    text = re.sub(rb"#.*", b"", read_normalized_text(path))
    # Some writers omit the line break after the keyword.
    if not (header := re.match(rb"\s*(?:(?:ST)?(C?)(N?)OFF)?\s*(\d+) +(\d+)(?: +\d+)? *\n", text)):
        raise ValueError("missing OFF header")
    vertex_count, face_count = int(header[3]), int(header[4])
    check_counts(vertex_count, face_count)
    lines = [line for line in text[header.end() :].split(b"\n") if line.strip()]
    if not vertex_count or len(lines) != vertex_count + face_count:
        raise ValueError(
            f"file is truncated or corrupt: expected {vertex_count:,} vertices and {face_count:,} faces, "
            f"got {len(lines):,} lines"
        )
    color_start = 6 if header[2] else 3  # after the normal
    table = parse_columns(lines[:vertex_count], [0, 1, 2, *(range(color_start, color_start + 3) if header[1] else ())])
    mesh = Mesh(table[:, :3].copy(), vertex_arrays={"rgb": convert_colors(table[:, 3:])} if header[1] else {})
    if face_count:
        _add_faces(mesh, lines[vertex_count:])
    return mesh


def _add_faces(mesh: Mesh, lines: list[bytes]) -> None:
    """Add faces from `lines` that hold a size, that many vertex indices, and optionally a color."""
    values = parse_numbers(b" nan ".join(lines) + b" nan")
    ends = np.flatnonzero(np.isnan(values))
    starts = np.r_[0, ends[:-1] + 1]
    sizes = np.nan_to_num(values[starts]).clip(-1, len(values)).astype(np.int64)
    color_sizes = ends - starts - 1 - sizes
    if len(ends) != len(lines) or (sizes < 0).any() or (color_sizes < 0).any():
        raise ValueError("a face is truncated or corrupt")
    corners = values[(starts + 1 - (sizes.cumsum() - sizes)).repeat(sizes) + np.arange(sizes.sum())]
    color_starts, arrays = starts + 1 + sizes, {}
    if (has_color := color_sizes >= 3).any():
        arrays["rgb"] = np.full((len(lines), 3), 255, np.uint8)
        arrays["rgb"][has_color] = convert_colors(values[color_starts[has_color, None] + np.arange(3)])
    elif (color_sizes == 1).all():
        arrays["label"] = values[color_starts]
    mesh.add_polygons(corners, sizes, arrays)
