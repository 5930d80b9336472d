import numpy as np
import pytest
import torch

from monai_ext.data import InputError, Mesh
from monai_ext.transforms import AlignJawd
from tests.transforms.teeth.phantom_jaw import MESH, load_jaw


@pytest.fixture(scope="module")
def aligned_jaw():
    return AlignJawd()(load_jaw())


@pytest.mark.parametrize("factor", [0.001, 0.1, 10])
def test_non_mm_units_are_rejected_without_scale(factor):
    mesh = Mesh(MESH.vertices * factor, MESH.faces)
    with pytest.raises(InputError, match=r"a.ply: mesh width is .*set scale"):
        load_jaw(mesh)
    queries = slice(-len(MESH.faces), None)
    torch.testing.assert_close(
        load_jaw(mesh, scale=1 / factor)["image"][:, queries], load_jaw()["image"][:, queries], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("winding", ["partial", "random", "two-sided"])
def test_inconsistent_winding_gives_same_surface(winding):
    count = len(MESH.faces)
    is_flipped = np.arange(count) < count / 3 if winding == "partial" else np.random.default_rng(0).random(count) < 0.5
    faces = np.where(is_flipped[:, None], MESH.faces[:, ::-1], MESH.faces)
    image = load_jaw(Mesh(MESH.vertices, np.r_[faces[:, ::-1], faces] if winding == "two-sided" else faces))["image"]
    torch.testing.assert_close(image[:6, -count:], load_jaw()["image"][:6, -count:], atol=1e-3, rtol=0)


def test_distant_outliers_are_ignored_and_missing_faces_rejected():
    vertices = np.r_[MESH.vertices, MESH.vertices[:300] + 150]
    mesh = Mesh(vertices, np.r_[MESH.faces, MESH.faces[(MESH.faces < 300).all(1)] + len(MESH.vertices)])
    assert float(load_jaw(mesh)["image"][6].sum()) == pytest.approx(float(load_jaw()["image"][6].sum()), rel=1e-3)
    with pytest.raises(InputError, match="may be truncated"):
        load_jaw(Mesh(MESH.vertices, MESH.faces[: len(MESH.faces) // 2]))


def test_alignment_flips_inward_normals(aligned_jaw):
    inverted = AlignJawd()(load_jaw(Mesh(MESH.vertices, MESH.faces[:, ::-1].copy())))
    assert min(jaw["surface"][:, 5].median() for jaw in (aligned_jaw, inverted)) > 0.5
