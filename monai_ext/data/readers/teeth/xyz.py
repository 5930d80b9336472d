"""Read XYZ point clouds."""

import io
import re
from pathlib import Path

from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.readers.teeth.parsing import MAX_HEADER_BYTES, check_counts, parse_columns, read_normalized_text


def read_xyz(path: Path) -> Mesh:
    """Read one point per line, from the columns that a header names x, y and z, or else from the first three."""
    text = read_normalized_text(path).replace(b'"', b"")
    first_row = re.search(rb"(?m)^ *+(?:[-+.\d][-+.\deE]*+[ ;,]++){2}[-+.\d].*", text[:MAX_HEADER_BYTES])
    if text.startswith(b"ply"):
        raise ValueError("content is a PLY file; change the extension to .ply")
    if not first_row:
        raise ValueError("file has no points")
    has_decimal_commas = re.search(rb";|\d +[-+\d]", first_row[0])  # the delimiter is not a comma
    header = b"".join(text[: first_row.start()].lower().splitlines()[-1:])
    if re.search(rb"[ ;,]-?\d+[.,]\d+[ ;,]+-?\d", header) and not header.startswith((b"# ", b"//")):
        raise ValueError("missing coordinate in the first point")
    names = re.findall(rb"\w+|(?<![^,;])(?=[,;])", header)
    columns = [names.index(axis) for axis in (b"x", b"y", b"z")] if {b"x", b"y", b"z"} <= {*names} else [0, 1, 2]
    body = text[first_row.start() :].replace(b",", b"." if has_decimal_commas else b" ").replace(b";", b" ")
    check_counts(body.count(b"\n"), 0)
    return Mesh(parse_columns(io.BytesIO(body), columns))
