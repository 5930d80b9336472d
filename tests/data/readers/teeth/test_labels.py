import numpy as np
import pytest
import trimesh

from monai_ext.data import (
    InputError,
    Mesh,
    read_jaw_labels,
    read_mesh,
    write_json,
    write_mesh,
)
from tests.data.readers.teeth.labeled_jaws import FACE_LABELS, LABELS, MESH


def test_all_label_formats_give_same_fdi_numbers(tmp_path):
    universal = np.select([LABELS > 20, LABELS > 10], [LABELS - 12, 19 - LABELS])
    write_json(tmp_path / "a.json", {"labels": LABELS.tolist()})
    np.save(tmp_path / "a.npy", universal[:, None].astype(np.float32))
    np.savetxt(tmp_path / "a.txt", LABELS + 100 * (LABELS > 0), "%d")
    order = np.random.default_rng(0).permutation(len(LABELS))
    write_mesh(tmp_path / "a.ply", Mesh(MESH.vertices[order]), LABELS[order])
    mapping = {str(number + 100): number for number in set(LABELS.tolist())}
    for name, numbering in {"a.json": "fdi", "a.npy": "Universal", "a.txt": mapping, "a.ply": "fdi"}.items():
        labels = read_jaw_labels(tmp_path / name, MESH, numbering)
        assert (labels.vertices.tolist(), labels.jaw) == (LABELS.tolist(), "upper")


def test_unknown_color_is_logged_and_ignored(tmp_path, caplog):
    colors = np.stack([FACE_LABELS, 2 * FACE_LABELS, 0 * FACE_LABELS + 9], 1)
    palette = {",".join(map(str, color)): int(color[0]) for color in colors}
    colors[:3] = 1, 2, 3
    trimesh.Trimesh(MESH.vertices, MESH.faces, face_colors=colors, process=False).export(tmp_path / "a.ply")
    assert read_jaw_labels(tmp_path / "a.ply", palette=palette).faces.tolist() == [-1] * 3 + FACE_LABELS[3:].tolist()
    assert "3 colors that are not in the palette (1,2,3)" in caplog.text
    with pytest.raises(InputError, match=r"a.ply: has no labels.*set palette"):
        read_jaw_labels(tmp_path / "a.ply")


def test_json_jaw_is_validated_and_fdi_overrides_numbering(tmp_path):
    write_json(tmp_path / "a.json", {"jaw": "upper", "labels": LABELS[MESH.faces].ravel().tolist()})  # per corner
    assert (read_jaw_labels(tmp_path / "a.json", MESH, "universal").vertices == LABELS)[MESH.faces].all()
    write_json(tmp_path / "b.json", {"jaw": "lower", "labels": LABELS.tolist()})
    with pytest.raises(InputError, match="'jaw' is lower"):
        read_jaw_labels(tmp_path / "b.json", MESH)


def test_number_shared_by_instances_is_ignored(tmp_path):
    write_json(
        tmp_path / "a.json", {"labels": np.where(LABELS == 12, 11, LABELS).tolist(), "instances": LABELS.tolist()}
    )
    expected = np.where(np.isin(LABELS, [11, 12]), -1, LABELS)
    np.testing.assert_array_equal(read_jaw_labels(tmp_path / "a.json", MESH).vertices, expected)


def test_obj_labels_are_read_from_colors_or_per_polygon(tmp_path):
    (tmp_path / "a.obj").write_text("v 0 0 0 1 0 0\nv 1 0 0 1 1 1\nv 1 1 0 0 0 1\nv 0 1 0 1 1 1\nf 1 2 3 4\nf 1 2 4")
    assert read_jaw_labels(tmp_path / "a.obj").vertices.tolist() == [11, 0, 12, 0]
    (tmp_path / "a.txt").write_text("11 12")
    assert read_jaw_labels(tmp_path / "a.txt", read_mesh(tmp_path / "a.obj")).faces.tolist() == [11, 11, 12]


@pytest.mark.parametrize(("right", "left"), [("UR{}", "ul{}"), ("{}┘", "└{}")])
def test_palmer_names_are_read(tmp_path, right, left):
    names = [(left if number > 20 else right).format(number % 10) if number else "0" for number in LABELS]
    (tmp_path / "a.txt").write_text("\n".join(names), encoding="utf-8")
    np.testing.assert_array_equal(read_jaw_labels(tmp_path / "a.txt", MESH, "palmer").vertices, LABELS)
    np.save(tmp_path / "a.npy", LABELS > 0)
    assert set(read_jaw_labels(tmp_path / "a.npy", MESH, {"1": "LR8"}).vertices) == {0, 48}
