import numpy as np
import pytest

from monai_ext.bundle import open_workflow
from monai_ext.data import (
    InputError,
    read_jaw_cases,
    write_json,
    write_mesh,
)
from monai_ext.phantoms import arch_phantom
from monai_ext.transforms import LoadJawLabelsd
from tests.data.readers.teeth.labeled_jaws import FACE_LABELS, INSPECT_JAW, LABELS, MESH


@pytest.mark.parametrize(
    ("changes", "ignored"), [({26: 16}, [16]), ({14: 15, 15: 14}, [15, 14]), ({13: 26, 26: 13}, [13, 26])]
)
@pytest.mark.parametrize("by_face", [False, True])
def test_misplaced_teeth_and_unknown_numbers_are_rejected_or_ignored(tmp_path, caplog, changes, ignored, by_face):
    write_mesh(tmp_path / "a.ply", MESH)
    corrupted = np.array([changes.get(number, number) for number in (FACE_LABELS if by_face else LABELS)])
    np.savetxt(tmp_path / "a.txt", [99, *corrupted[1:]])
    with pytest.raises(InputError, match=r"out of order in .*a\.txt; .*misplaced_labels=ignore"):
        read_jaw_cases(tmp_path, INSPECT_JAW)
    labels = LoadJawLabelsd(misplaced_labels="ignore")({"image": tmp_path / "a.ply", "label": tmp_path / "a.txt"})[
        "label"
    ]
    assert "1 unknown labels (99)" in caplog.text
    assert f"a.txt: ignoring labels {ignored}, which are scattered" in caplog.text
    assert set(labels.vertices) == {-1, *LABELS} - {*changes, *ignored}
    actual = labels.faces if by_face else labels.vertices
    assert (actual[np.isin(corrupted, ignored)] == -1).all()
    assert (actual == corrupted)[~np.isin(corrupted, ignored)].mean() > 0.98


def test_scoring_keeps_transposed_teeth(tmp_path):
    transposed = np.array([{13: 14, 14: 13}.get(number, number) for number in LABELS])
    write_mesh(tmp_path / "a.ply", MESH, transposed)
    workflow = open_workflow("teeth_instance_segmentation", "evaluate")
    item = workflow.parser.get_parsed_content("preprocessing")(read_jaw_cases(tmp_path, INSPECT_JAW)[0])
    np.testing.assert_array_equal(item["label"].vertices, transposed)


@pytest.mark.parametrize(("number", "cause"), [(15, "multiple instances"), (36, "opposite jaw")])
def test_label_file_that_loses_a_tooth_is_rejected(tmp_path, number, cause):
    write_mesh(tmp_path / "a.ply", MESH)
    labels = np.where(LABELS == 14, number, LABELS)
    write_json(tmp_path / "a.json", {"labels": labels.tolist(), "instances": LABELS.tolist()})
    with pytest.raises(InputError, match=cause):
        read_jaw_cases(tmp_path, INSPECT_JAW)


def test_labeled_mesh_of_another_jaw_in_same_pose_is_rejected(tmp_path):
    for name, seed, spacing in [("scan", 0, 0.5), ("resampled", 0, 0.9), ("other", 1, 0.3)]:
        write_mesh(tmp_path / f"{name}.ply", *arch_phantom("upper", seed, spacing, posed=False))
    assert (
        LoadJawLabelsd()({"image": tmp_path / "scan.ply", "label": tmp_path / "resampled.ply"})["label"].jaw == "upper"
    )
    with pytest.raises(InputError, match=r"other\.ply: labeled mesh does not match"):
        LoadJawLabelsd()({"image": tmp_path / "scan.ply", "label": tmp_path / "other.ply"})
