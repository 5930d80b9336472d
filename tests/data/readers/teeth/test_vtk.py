from pathlib import Path

import numpy as np
import pytest

from monai_ext.data import InputError, read_jaw_labels, read_mesh
from tests.data.readers.teeth.labeled_jaws import FACE_LABELS, MESH
from tests.data.readers.teeth.mesh_samples import FACES, VERTICES, write_file

# Written by VTK 9.7: a vertex, a line, a quad, a triangle and a strip, with metadata and most array types.
FILES = sorted(Path(__file__).with_name("vtk").glob("*.vtk"))
HEADER = "# vtk DataFile Version 4.2\n\nASCII\nDATASET {}\nPOINTS 4 float\n0 0 0 1 0 0 0 1 0 0 0 1\n"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_files_written_by_vtk_are_read(path):
    mesh = read_mesh(path)
    assert (mesh.vertices.tolist(), mesh.faces.tolist()) == (VERTICES, [*FACES, [0, 1, 4], [4, 1, 3], [4, 3, 2]])
    assert mesh.face_arrays["Tooth ID"].tolist() == mesh.face_arrays["Label"].tolist() == [11, 11, 21, 12, 12, 12]
    assert mesh.face_arrays["rgb"][1:4].tolist() == [[255, 0, 0], [127, 255, 0], [0, 0, 255]]
    assert mesh.vertex_arrays["FDI"].tolist() == [11, 11, 0, 11, 11, 21]
    assert mesh.vertex_arrays["ids"].tolist() == list(range(6))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_ascii_jaw_with_cell_labels_is_read(tmp_path, line_end):
    with (path := tmp_path / "jaw.vtk").open("w", newline=line_end) as file:
        file.write(f"# vtk DataFile Version 4.2\njaw\nASCII\nDATASET POLYDATA\nPOINTS {len(MESH.vertices)} float\n")
        np.savetxt(file, MESH.vertices, "%.7e")
        file.write(f"POLYGONS {len(MESH.faces)} {4 * len(MESH.faces)}\n")
        np.savetxt(file, MESH.faces, "3 %d %d %d")
        file.write(f"CELL_DATA {len(MESH.faces)}\nSCALARS Label int 1\nLOOKUP_TABLE default\n")
        np.savetxt(file, FACE_LABELS, "%d")
    np.testing.assert_allclose(read_mesh(path).vertices, MESH.vertices, atol=1e-4)
    np.testing.assert_array_equal(read_mesh(path).faces, MESH.faces)
    np.testing.assert_array_equal(read_jaw_labels(path).faces, FACE_LABELS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER.format("STRUCTURED_POINTS"), "expected the DATASET POLYDATA"),
        (HEADER.format("UNSTRUCTURED_GRID") + "CELLS 1 5\n4 0 1 2 3\nCELL_TYPES 1\n10\n", "expected a surface"),
        (HEADER.format("POLYDATA") + "POLYGONS 2 8\n3 0 1 2\n", "truncated"),
        (HEADER.format("POLYDATA") + "POLYGONS 1 4\n5 0 1 2\n", "corrupt"),
        (HEADER.format("POLYDATA") + "POLYGONS 1 4\n3 0 1 4\n", "out of range"),
        (HEADER.format("POLYDATA").replace("S 4", "S 9000000000"), "limits are"),
        (FILES[-1].read_bytes()[:-9], "truncated"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"a.vtk: .*{cause}"):
        read_mesh(write_file(tmp_path / "a.vtk", content))
