import numpy as np
import pytest
import trimesh

from monai_ext.data import (
    InputError,
    read_jaw_cases,
    write_json,
    write_mesh,
)
from monai_ext.phantoms import arch_phantom
from tests.data.readers.teeth.labeled_jaws import INSPECT_JAW, LABELS, MESH


def write_jaw(path, jaw="upper", seed=0, label=None):
    mesh, labels = arch_phantom(jaw, seed, 1.5, crowding=1)
    write_mesh(path, mesh)
    write_json(label or path.with_suffix(".json"), {"labels": labels.tolist()})


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (LABELS[1:], "labels, but the scan has"),
        (LABELS % 10, "not permanent teeth in the fdi numbering"),
        (LABELS + 0.5, "not permanent teeth"),
        (0 * LABELS, "no tooth labels"),
        (np.where(LABELS > 20, LABELS + 10, LABELS), "both jaws"),
        (np.select([LABELS > 20, LABELS > 10], [LABELS - 10, LABELS + 10]), "left and right are swapped"),
        (np.random.default_rng(0).permutation(LABELS), "vertex order"),
    ],
)
def test_invalid_labels_are_rejected(tmp_path, labels, cause):
    write_mesh(tmp_path / "a.ply", MESH)
    write_json(tmp_path / "a.json", {"labels": labels.tolist()})
    with pytest.raises(InputError, match=rf"a\.(json|ply): .*{cause}"):
        read_jaw_cases(tmp_path, INSPECT_JAW)


def test_directory_is_patient_if_file_names_only_identify_jaw(tmp_path):
    for seed, name in enumerate(["Ann/LowerJawScan", "Ann/UpperJawScan", "Bob/UpperJawScan"]):
        write_jaw(tmp_path / f"{name}.ply", name[4:9].lower(), seed)
    assert [case["patient"] for case in read_jaw_cases(tmp_path, INSPECT_JAW)] == ["Ann", "Ann", "Bob"]


def test_upper_and_lower_with_same_number_share_patient(tmp_path):
    for seed, name in enumerate(["Upper001_whole", "Lower001_missing", "Upper002_whole"]):
        write_jaw(tmp_path / f"{name}.ply", name[:5].lower(), seed)
    first, second, third = (case["patient"] for case in read_jaw_cases(tmp_path, INSPECT_JAW))
    assert first == second != third


def test_labels_are_found_in_sidecar_label_directory_or_mesh(tmp_path):
    write_jaw(tmp_path / "scans/ann.ply", seed=1)
    write_jaw(tmp_path / "scans/bob.ply", seed=2, label=tmp_path / "labels/bob.json")
    write_mesh(tmp_path / "scans/cy.PLY", MESH, LABELS)
    (tmp_path / "scans/._ann.ply").write_bytes(b"\0\5")
    cases = read_jaw_cases(tmp_path, INSPECT_JAW)
    assert [case.get("label") for case in cases] == [tmp_path / "scans/ann.json", tmp_path / "labels/bob.json", None]
    (tmp_path / "list.csv").write_text("image;label\nscans/ann.ply;\nscans/bob.ply;labels/bob.json\nscans/cy.PLY;\n")
    listed_cases = read_jaw_cases(tmp_path / "list.csv", INSPECT_JAW)
    assert [case.get("label") for case in listed_cases] == [case.get("label") for case in cases]


def test_paired_and_duplicate_jaws_share_patient(tmp_path):
    for name, jaw, seed in [("ann_UpperJaw", "upper", 1), ("ann_LowerJaw", "lower", 2), ("bob", "upper", 3)]:
        write_jaw(tmp_path / f"{name}.ply", jaw, seed)
    write_mesh(tmp_path / "cy.ply", *arch_phantom("upper", 1, 1.5, crowding=1, posed=False))
    patients = [case["patient"] for case in read_jaw_cases(tmp_path, INSPECT_JAW)]
    assert patients[0] == patients[1] == patients[3] != patients[2]
    (tmp_path / "list.csv").write_text("image,split\nann_UpperJaw.ply,train\ncy.ply,test\n")
    with pytest.raises(InputError, match="are scans of the same jaw, but are in train and test"):
        read_jaw_cases(tmp_path / "list.csv", INSPECT_JAW)


def test_real_duplicates_are_merged_and_similar_jaws_are_not(real_data, tmp_path):
    names = ["036_L", "045_L", "071_U", "095_U", "067_U", "069_U"]
    (tmp_path / "list.csv").write_text(
        "\n".join(["image", *(f"{real_data}/dental/iosseg/{name}.ply" for name in names)])
    )
    patients = [case["patient"][:3] for case in read_jaw_cases(tmp_path / "list.csv", INSPECT_JAW)]
    assert patients == ["036", "036", "071", "071", "067", "069"]


@pytest.mark.parametrize("name", ["labels/anne.json", "export/ann.json", "scans/ann_v2.json"])
def test_misplaced_label_file_is_rejected(tmp_path, name):
    write_mesh(tmp_path / "scans/ann.ply", MESH, LABELS)
    write_jaw(tmp_path / "scans/bob.ply", seed=2)
    write_json(tmp_path / name, {"labels": LABELS.tolist()})
    with pytest.raises(InputError, match=rf"{name}: label file matches no scan, while .*ann\.ply"):
        read_jaw_cases(tmp_path, INSPECT_JAW)


def test_teeth3ds_is_read_with_its_official_split(tmp_path):
    names = ["00OMSZGW_upper", "00OMSZGW_lower", "013FHA7K_upper", "013FHA7K_lower", "patient13_lower"]
    for seed, name in enumerate(names):
        patient, jaw = name.split("_")
        path = tmp_path / f"data_part_{seed + 1}/{jaw}/{patient}/{name}.obj"
        mesh, labels = arch_phantom(jaw, seed, 1.5, crowding=1)
        content = {"id_patient": patient, "jaw": jaw, "labels": labels.tolist(), "instances": labels.tolist()}
        write_json(path.with_name(f"{name}__kpt.json" if patient == "patient13" else f"{name}.json"), content)
        trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).export(path)
    for directory, name in {"Teeth3DS": names[2], "3DTeethLand_challenge": names[0]}.items():
        (tmp_path / f"{directory}_train_test_split").mkdir()
        (tmp_path / f"{directory}_train_test_split/testing_upper.txt").write_text(f"{name}\r\n")
    cases = {case["name"]: (case["patient"], case.get("split")) for case in read_jaw_cases(tmp_path, INSPECT_JAW)}
    assert cases == {names[0]: ("00OMSZGW", None), names[1]: ("00OMSZGW", None), names[2]: ("013FHA7K", "test")}


@pytest.mark.parametrize(
    ("name", "source"), [("002U.npy", ""), ("other.txt", ""), ("002U.json", ""), ("002_U_v2.json", "list.csv")]
)
def test_misnamed_label_file_beside_its_scan_is_rejected(tmp_path, name, source):
    write_mesh(tmp_path / "002_U.ply", MESH, LABELS)
    (tmp_path / "list.csv").write_text("image\n002_U.ply\n")
    (tmp_path / "notes.txt").write_text("1 2 3")
    write_json(tmp_path / "settings.json", {"labels": {"gingiva": 0}})
    write_json(tmp_path / "002_U_pred.json", {"labels": LABELS.tolist()})
    assert len(read_jaw_cases(tmp_path / source, INSPECT_JAW)) == 1
    if name.endswith(".json"):
        write_json(tmp_path / name, {"labels": LABELS.tolist()})
    else:
        (np.save if name.endswith(".npy") else np.savetxt)(tmp_path / name, LABELS)
    with pytest.raises(InputError, match=rf"{name}: label file matches no scan, while .*002_U\.ply"):
        read_jaw_cases(tmp_path / source, INSPECT_JAW)


def read_teeth3ds_splits(root, list_directories, scan_directory="data_part_1/upper"):
    for seed, patient in enumerate(["AAAA", "BBBB"]):
        path = root / f"{scan_directory}/{patient}/{patient}_upper.obj"
        mesh, labels = arch_phantom("upper", seed, 1.5, crowding=1)
        write_json(path.with_suffix(".json"), {"labels": labels.tolist()})
        trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).export(path)
    for name in list_directories:
        (root / name).mkdir()
        (root / name / "testing_upper.txt").write_text("BBBB_upper\n")
    return {case["name"]: case.get("split") for case in read_jaw_cases(root, INSPECT_JAW)}


@pytest.mark.parametrize("scan_directory", ["data_part_1/upper", "obj"])
def test_teeth3ds_split_applies_despite_extra_mesh_and_renamed_directories(tmp_path, scan_directory):
    write_mesh(tmp_path / "preview.ply", *arch_phantom("lower", spacing=1.5))
    splits = read_teeth3ds_splits(tmp_path, ["train_test_split"], scan_directory)
    assert splits == {"AAAA_upper": None, "BBBB_upper": "test", "preview": None}


def test_missing_teeth3ds_split_is_logged_and_ambiguous_one_is_rejected(tmp_path, caplog):
    assert set(read_teeth3ds_splits(tmp_path, []).values()) == {None}
    assert "official upper test scans may be used for training" in caplog.text
    with pytest.raises(InputError, match=r"has test lists in .*first and .*second"):
        read_teeth3ds_splits(tmp_path, ["first", "second"])
