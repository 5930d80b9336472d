import pytest

from monai_ext.data import InputError, read_jaw_labels, read_mesh
from tests.data.readers.teeth.mesh_samples import FACES, ROWS, VERTICES, write_file


@pytest.mark.parametrize("header", ["OFF\n# comment\n\n6 2 0", "OFF6 2 0"])
@pytest.mark.parametrize("colors", [("255 0 0", "127 255 0 255"), ("1.0 0 0 1", "0.498 1 0 1"), ("11", "21")])
def test_mixed_polygons_keep_their_order_and_colors(tmp_path, header, colors):
    text = "\r\n".join([header, *ROWS, f"4 0 1 3 4 {colors[0]}", f"3  0 4 5 {colors[1]} # comment", ""])
    mesh = read_mesh(path := write_file(tmp_path / "a.off", text))
    assert (mesh.vertices.tolist(), mesh.faces.tolist()) == (VERTICES, FACES)
    assert read_jaw_labels(path).faces.tolist() == [11, 11, 21]


@pytest.mark.parametrize(("keyword", "suffix"), [("COFF", " 0 0 255 255"), ("CNOFF", " 0 1 0 0 0 255 255")])
def test_vertex_colors_follow_normals(tmp_path, keyword, suffix):
    text = "\n".join([keyword, "6 1 0", *(row + suffix for row in ROWS), "3 0 1 3"])
    assert read_jaw_labels(write_file(tmp_path / "a.off", text)).vertices.tolist() == [12] * 6


@pytest.mark.parametrize("faces", [[], ["4 0 1 2"]])
def test_truncated_file_is_rejected(tmp_path, faces):
    with pytest.raises(InputError, match=r"a\.off: .*truncated"):
        read_mesh(write_file(tmp_path / "a.off", "\n".join(["OFF", "6 1 0", *ROWS, *faces])))
