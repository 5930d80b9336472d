import pytest

from monai_ext.data import read_mesh
from tests.data.readers.teeth.mesh_samples import ROWS, VERTICES, write_file


@pytest.mark.parametrize(
    ("header", "row", "decimal_separator"),
    [
        ("", "{} {} {}", "."),
        ("6\n", "{}\t{}\t{}\t255", ","),
        ("x;y;z\n", "{};{};{}", ","),
        ("//X,Y,Z\n", "{}, {}, {}", "."),
        ("Scan 1\n,z,y,x\n", '7,"{2}",{1},{0}', "."),
    ],
)
def test_headers_delimiters_and_decimal_commas_are_parsed(tmp_path, header, row, decimal_separator):
    text = header + "\n".join(row.format(*values.replace(".", decimal_separator).split()) for values in ROWS)
    mesh = read_mesh(write_file(tmp_path / "a.xyz", text))
    assert (mesh.vertices.tolist(), len(mesh.faces)) == (VERTICES, 0)
