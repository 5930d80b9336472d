import numpy as np
import pytest
import trimesh

from monai_ext.data import InputError, read_mesh
from monai_ext.phantoms import arch_phantom
from tests.data.readers.teeth.mesh_samples import PLY_HEADER, VTP_FILES, write_file


@pytest.fixture(scope="module")
def arch_mesh():
    mesh, _ = arch_phantom(spacing=2.5)
    return trimesh.Trimesh(mesh.vertices.astype(np.float32), mesh.faces, process=False)


def test_corrupt_file_error_names_file(tmp_path, arch_mesh):
    valid_files = {
        "a.stl": arch_mesh.export(file_type="stl"),
        "b.stl": arch_mesh.export(file_type="stl_ascii").encode(),
        "a.ply": arch_mesh.export(file_type="ply"),
        "b.ply": arch_mesh.export(file_type="ply", encoding="ascii"),
        **{path.name: path.read_bytes() for path in VTP_FILES},
    }
    for name, content in valid_files.items():
        for corrupt in (b"", content[:40], content[: len(content) // 2], content[:-70], b"Not mesh data.\n" * 99):
            with pytest.raises(InputError, match=f"{name}: cannot be read as"):
                read_mesh(write_file(tmp_path / name, corrupt))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.ply", PLY_HEADER.format("binary_little_endian", 4 * 10**9), "limits are"),
        ("a.stl", bytes(80) + b"\xff\xff\xff\xff" + bytes(100), "the limit is"),
        ("a.vtp", '<VTKFile><PolyData><Piece NumberOfPoints="9000000000"/></PolyData></VTKFile>', "limits are"),
        ("a.ply", PLY_HEADER.format("binary_little_endian", 4 * 10**6) + "few", "truncated"),
        ("a.ply", PLY_HEADER.format("ascii", 1) + "0 0 0\n3 0 0 0 1\n1e18 0 0 0 1", "truncated"),
        ("a.ply", PLY_HEADER.format("ascii", 1) + "0 0 0\n" + "3 0 0 0 1\n" * 3, "more data than its header"),
        ("a.ply", PLY_HEADER.format("ascii", 1) + "0 0 0\n" + "3 0 0 -1 1\n" * 2, "vertex index out of range"),
        ("a.stl", "solid\nouter loop\nvertex 0 0 0\nvertex 0 0 1\nendloop\nendsolid", "three vertices"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 4", "vertex index out of range"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2", "truncated"),
        ("a.obj", "v 0 0 nan", "not finite"),
        ("a.ply", PLY_HEADER.format("ascii", 1).replace("float y", "real y"), "line 'property real y'"),
        ("a.ply", PLY_HEADER.format("ascii", 1) + "0 zero 0", "non-numeric token"),
        ("a.xyz", PLY_HEADER.format("ascii", 1) + "0 0 0", "is a PLY file"),
        ("a.xyz", "1 2 3\n4 5", "missing coordinate"),
        ("a.xyz", "Not mesh data.", "no points"),
        ("a.xyz", "x,y,z\nNaN,2.5,3.5\n1,2,3", "missing coordinate"),
        ("a.png", "", "unsupported mesh extension"),
    ],
)
def test_invalid_file_error_states_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_mesh(write_file(tmp_path / name, content))


def test_real_files_have_expected_vertex_counts(real_data):
    for name, count in {"unlabelled-obj/cast1_lower.obj": 19325, "meshlabeler/Example_01.vtp": 50643}.items():
        assert len(read_mesh(real_data / "dental" / name).vertices) == count
