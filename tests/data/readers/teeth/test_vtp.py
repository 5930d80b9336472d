import pytest

from monai_ext.data import read_mesh
from tests.data.readers.teeth.mesh_samples import FACES, VERTICES, VTP_FILES


@pytest.mark.parametrize("path", VTP_FILES, ids=lambda path: path.stem)
def test_files_written_by_vtk_are_read(path):
    mesh = read_mesh(path)
    assert (mesh.vertices.tolist(), mesh.faces.tolist()) == (VERTICES, FACES)
    assert mesh.face_arrays["Label"].tolist() == [11, 11, 21]
