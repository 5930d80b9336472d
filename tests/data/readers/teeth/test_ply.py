import struct

import numpy as np
import pytest

from monai_ext.data import InputError, read_mesh
from tests.data.readers.teeth.mesh_samples import FACES, PLY_HEADER, ROWS, VERTICES, write_file


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_ascii_file_with_mixed_polygons_and_latin1_comment_is_read(tmp_path, line_end):
    text = PLY_HEADER.format("ascii", 6) + "\n".join([*ROWS, "", "4 0 1 3 4 11", "3 0 4 5 21", "", ""])
    mesh = read_mesh(write_file(tmp_path / "a.ply", text.replace("\n", line_end).encode("latin-1")))
    assert (mesh.vertices.tolist(), mesh.faces.tolist()) == (VERTICES, FACES)
    assert mesh.face_arrays["label"].tolist() == [11, 11, 21]


@pytest.mark.parametrize("seed", range(24))
def test_random_layout_is_read_and_truncation_is_rejected(tmp_path, seed):
    """Covers uniform and mixed polygon sizes, a second list property, and unrelated properties and elements."""
    rng = np.random.default_rng(seed)
    encoding, byte_order = [("ascii", ""), ("binary_little_endian", "<"), ("binary_big_endian", ">")][seed % 3]
    count_type, size_code = [("uchar", "B"), ("int32", "i"), ("ushort", "H")][rng.integers(3)]
    polygons = [rng.integers(6, size=rng.integers(3, 6) if seed % 2 else 4).tolist() for _ in range(9)]
    records = [("fdBf", [z, x, 7, y]) for x, y, z in VERTICES] + [("hh", [1, 2])] * 3
    for label, corners in enumerate(polygons):
        extra = [0.5] * (6 * rng.integers(2) if seed % 4 == 3 else 2)
        codes = f"b{size_code}{len(corners)}IB{len(extra)}fh"
        records.append((codes, [-1, len(corners), *corners, len(extra), *extra, label]))
    header = (
        f"ply\nformat {encoding} 1.0\nelement vertex 6\nproperty float z\nproperty double x\nproperty uchar quality\n"
        "property float32 y\nelement edge 3\nproperty short a\nproperty short b\nelement face 9\nproperty char flags\n"
        f"property list {count_type} uint vertex_index\nproperty list uchar float texcoord\nproperty short label\n"
        "end_header\n"
    )
    body = [
        struct.pack(byte_order + codes, *row) if byte_order else f"{' '.join(map(str, row))}\n".encode()
        for codes, row in records
    ]
    content = header.encode() + b"".join(body)
    mesh = read_mesh(write_file(tmp_path / "a.ply", content + b"\n" * (seed > 11)))
    fans = [
        (label, [polygon[0], *polygon[k : k + 2]])
        for label, polygon in enumerate(polygons)
        for k in range(1, len(polygon) - 1)
    ]
    assert mesh.vertices.tolist() == VERTICES
    assert list(zip(mesh.face_arrays["label"].tolist(), mesh.faces.tolist(), strict=True)) == fans
    for end in rng.integers(len(content) - 2, size=10):
        with pytest.raises(InputError, match=r"a\.ply: cannot be read"):
            read_mesh(write_file(tmp_path / "a.ply", content[:end]))


@pytest.mark.parametrize(
    ("dtype", "prefix", "values", "expected"),
    [
        ("uchar", "", "1 0 1", [1, 0, 1]),
        ("uchar", "diffuse_", "255 128 0", [255, 128, 0]),
        ("float", "", "1 0.502 0", [255, 128, 0]),
        ("ushort", "", "65535 32896 0", [255, 128, 0]),
    ],
)
def test_ascii_colors_and_strip_properties_are_read(tmp_path, dtype, prefix, values, expected):
    colors = "".join(f"property {dtype} {prefix}{name}\n" for name in ("red", "green", "blue"))
    header = PLY_HEADER.format("ascii", 6).replace("element face", colors + "element tristrips")
    rows = [*(f"{row} {values}" for row in ROWS), "8 0 1 4 3 -1 0 4 5 11", "3 1 2 3 21"]
    mesh = read_mesh(write_file(tmp_path / "a.ply", header + "\n".join(rows)))
    assert mesh.vertex_arrays["rgb"].tolist() == [expected] * 6
    assert mesh.faces.tolist() == [[0, 1, 4], [4, 1, 3], [0, 4, 5], [1, 2, 3]]
    assert mesh.face_arrays["label"].tolist() == [11, 11, 11, 21]
