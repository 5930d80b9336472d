"""Sample geometry and files for the mesh reader tests."""

from pathlib import Path

# Written by VTK 9.7: a vertex cell with label 5, then a quad with label 11 and a triangle with label 21.
VTP_FILES = sorted(Path(__file__).with_name("vtp").glob("*.vtp"))
VERTICES = [[0, 0, 0], [1, 0, 0], [9, 9, 9], [1, 1, 0.5], [0, 1, 0], [-2.5, 0, 1]]
FACES = [[0, 1, 3], [0, 3, 4], [0, 4, 5]]
PLY_HEADER = (
    "ply\ncomment José\nformat {} 1.0\nelement vertex {}\nproperty float x\nproperty float y\nproperty float z\n"
    "element face 2\nproperty list uchar int vertex_indices\nproperty int label\nend_header\n"
)
ROWS = [" ".join(map(str, vertex)) for vertex in VERTICES]


def write_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
