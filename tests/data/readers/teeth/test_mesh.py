import struct

import numpy as np

from monai_ext.data import read_mesh
from tests.data.readers.teeth.mesh_samples import PLY_HEADER, VERTICES, VTP_FILES, write_file


def test_triangle_strips_are_triangulated(tmp_path):
    """The expected faces are VTK's triangulation of `strips.vtp`, without the degenerate triangles."""
    strips = [[0, 1, 4], [4, 1, 3], [4, 3, 2], [0, 4, 5]]
    mesh = read_mesh(VTP_FILES[0].with_name("strips") / "strips.vtp")
    assert mesh.faces.tolist() == [[0, 1, 3], *strips]
    assert mesh.face_arrays["Label"].tolist() == [5, 11, 11, 11, 21]
    header = PLY_HEADER.partition("element face")[0].format("binary_little_endian", 6)
    header += "element tristrips 1\nproperty list int int vertex_indices\nend_header\n"
    body = np.array(VERTICES, "<f4").tobytes() + struct.pack("<11i", 10, 0, 1, 4, 3, 2, -1, 0, 4, 5, 5)
    assert read_mesh(write_file(tmp_path / "a.ply", header.encode() + body)).faces.tolist() == strips
