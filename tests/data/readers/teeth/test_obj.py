import pytest

from monai_ext.data import read_mesh
from tests.data.readers.teeth.mesh_samples import FACES, ROWS, VERTICES, write_file


@pytest.mark.parametrize("faces", ["f 1 2 4 5\nf 1 5 6", "f 1/1/2 2//1 4/2 5\ng b\nf\t-6//1 -2//1 \\\n -1//2 # last"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_unreferenced_vertex_is_preserved(tmp_path, faces, line_end):
    text = "\ufeff" + "".join(f"v {row} 0.4902 0 1\nvn 0 0 1\n" for row in ROWS) + faces
    mesh = read_mesh(write_file(tmp_path / "Zoë 1.OBJ", text.replace("\n", line_end)))
    assert (mesh.vertices.tolist(), mesh.faces.tolist()) == (VERTICES, FACES)
    assert mesh.vertex_arrays["rgb"].tolist() == [[125, 0, 255]] * 6
