import numpy as np
import pytest
import trimesh

from monai_ext.data import read_mesh
from monai_ext.phantoms import arch_phantom
from tests.data.readers.teeth.mesh_samples import write_file


@pytest.fixture(scope="module")
def arch_mesh():
    mesh, _ = arch_phantom(spacing=2.5)
    return trimesh.Trimesh(mesh.vertices.astype(np.float32), mesh.faces, process=False)


@pytest.mark.parametrize("encoding", ["binary", "binary named solid", "ascii"])
def test_vertices_are_welded_in_order_of_first_occurrence(tmp_path, arch_mesh, encoding):
    content = arch_mesh.export(file_type="stl_ascii" if encoding == "ascii" else "stl")
    mesh = read_mesh(
        write_file(tmp_path / "a.STL", b"solid" + content[5:] + bytes(100) if "solid" in encoding else content)
    )
    np.testing.assert_allclose(mesh.vertices[mesh.faces], arch_mesh.triangles, atol=1e-5)
    assert list(dict.fromkeys(mesh.faces.ravel())) == list(range(len(np.unique(arch_mesh.faces))))
