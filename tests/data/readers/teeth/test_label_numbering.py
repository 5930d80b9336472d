import numpy as np
import pytest
import trimesh

from monai_ext.data import InputError, read_jaw_cases, read_jaw_labels, write_mesh
from monai_ext.ops.teeth.notation import convert_to_universal
from monai_ext.phantoms import arch_phantom
from monai_ext.transforms import LoadJawLabelsd
from tests.data.readers.teeth.labeled_jaws import INSPECT_JAW, LABELS, MESH

JAWS = {jaw: arch_phantom(jaw, spacing=0.7) for jaw in ("upper", "lower")}
LOWER_ANTERIOR, UPPER_LEFT = [33, 32, 31, 41, 42, 43], [23, 24, 25, 26, 27]


def write_segment(path, numbers, numbering, array="label", gingiva=0):
    """Write a jaw in which only the teeth with the FDI `numbers` are labeled, and return its FDI labels."""
    mesh, labels = JAWS["upper" if numbers[0] < 30 else "lower"]
    labels = np.where(np.isin(labels, numbers), labels, 0)
    values = np.full(len(labels), gingiva, np.uint8)
    for number in numbers:
        values[labels == number] = convert_to_universal(number) if numbering == "universal" else number
    trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_attributes={array: values}, process=False).export(path)
    return labels


@pytest.mark.parametrize(
    ("numbers", "actual", "wrong_setting"),
    [(LOWER_ANTERIOR, "universal", "auto"), (UPPER_LEFT, "universal", "fdi"), (UPPER_LEFT, "fdi", "universal")],
)
def test_widths_reject_the_wrong_numbering(tmp_path, numbers, actual, wrong_setting):
    expected, case = write_segment(tmp_path / "a.ply", numbers, actual), {"image": tmp_path / "a.ply"}
    np.testing.assert_array_equal(LoadJawLabelsd(actual)(case)["label"].vertices, expected)
    with pytest.raises(InputError, match=f"a.ply: the crowns' widths fit .* set numbering={actual}"):
        LoadJawLabelsd(wrong_setting)(case)


@pytest.mark.parametrize(("numbering", "gingiva"), [("universal", 0), ("universal", 33), ("fdi", 0)])
def test_array_name_selects_universal_if_the_values_allow_it(tmp_path, numbering, gingiva):
    expected = write_segment(tmp_path / "a.ply", LOWER_ANTERIOR, numbering, "UniversalID", gingiva)
    np.testing.assert_array_equal(read_jaw_labels(tmp_path / "a.ply").vertices, expected)


def test_ambiguous_numbering_needs_a_setting_or_another_fdi_file(tmp_path):
    write_segment(tmp_path / "ann.ply", [12, 13], "fdi")
    with pytest.raises(InputError, match=r"ann\.ply: the labels are valid as FDI and as Universal numbers"):
        read_jaw_cases(tmp_path, INSPECT_JAW)
    assert not LoadJawLabelsd("fdi")({"image": tmp_path / "ann.ply"})["label"].is_numbering_assumed
    write_mesh(tmp_path / "bob.ply", MESH, LABELS)
    assert len(read_jaw_cases(tmp_path, INSPECT_JAW)) == 2
