import pytest

from monai_ext.data import (
    InputError,
    read_metastasis_cases,
    read_metastasis_inputs,
    split_cases,
)
from tests.slide_files import create_files


def get_labels(cases):
    return {case["name"]: getattr(case["label"], "name", case["label"]) for case in cases}


def test_camelyon16_layout_is_labeled(tmp_path):
    create_files(
        tmp_path,
        "normal/n1.tif",
        "tumor/t1.tif",
        "tumor/t2.tif",
        "lesion_annotations/t1.geojson",
        "normal_7.tif",
    )
    expected = {"n1": "normal", "t1": "t1.geojson", "t2": "tumor", "normal_7": "normal"}
    assert get_labels(read_metastasis_cases(tmp_path)) == expected


def test_unannotated_slide_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"b\.tif: no annotation file or mask"):
        read_metastasis_cases(create_files(tmp_path, "a.tif", "a.geojson", "b.tif"))


def test_class_directories_are_not_patients(tmp_path):
    cases = read_metastasis_cases(create_files(tmp_path, *(f"{n % 2}/patch{n}.png" for n in range(20))))
    assert get_labels(cases) == {f"patch{n}": ["normal", "tumor"][n % 2] for n in range(20)}
    assert all({case["label"] for case in part} == {"normal", "tumor"} for part in split_cases(cases).values())


def test_data_list_mixes_slides_patches_and_label_types(tmp_path):
    create_files(tmp_path, "a.tif", "a.geojson", "b.tif", "c.png")
    (path := tmp_path / "cases.csv").write_text("image,label\na.tif,a.geojson\nb.tif,Micro\nc.png,1.0\n")
    cases = read_metastasis_cases(path)
    assert get_labels(cases) == {"a": "a.geojson", "b": "micro", "c": "tumor"}
    assert [case["is_slide"] for case in cases] == [True, True, False]
    path.write_text("image,label\na.tif,gone.xml\nc.png,stroma\n")
    with pytest.raises(InputError, match=r"(?s)2 \w+.*gone\.xml.*stroma"):
        read_metastasis_cases(path)


def test_input_patient_comes_from_node_name_or_pattern(tmp_path):
    create_files(tmp_path, "center_0/patient_004_node_1.tif", "center_0/s-12-a.tif", "out/s_heatmap.tif")
    assert [case["patient"] for case in read_metastasis_inputs(tmp_path)] == ["patient_004", "s-12-a"]
    assert [case["patient"] for case in read_metastasis_inputs(tmp_path, r"(\d+)")] == ["004", "12"]


def test_unlisted_slide_joins_its_listed_nodes_or_is_rejected(tmp_path):
    create_files(tmp_path, "case7_node_0.tif", "Case7_node_1.tif", "other.tif")
    (path := tmp_path / "cases.csv").write_text("image,patient\ncase7_node_0.tif,Ann\n")
    assert [case["patient"] for case in read_metastasis_inputs([path, tmp_path / "Case7_node_1.tif"])] == ["Ann"] * 2
    with pytest.raises(InputError, match=r"other\.tif: has no patient"):
        read_metastasis_inputs([path, tmp_path / "other.tif"])


def test_classes_are_inferred_unless_a_label_is_rare(tmp_path):
    create_files(tmp_path, *(f"{name}/{name}{n}.png" for name in ("Tumor", "fat", "normal") for n in range(5)))
    case = read_metastasis_cases(tmp_path, classes=None)[0]
    assert (case["classes"], case["tumor_classes"]) == (["normal", "fat", "Tumor"], ["Tumor"])
    create_files(tmp_path, "tumr/x.png")
    with pytest.raises(InputError, match="label 'tumr'"):
        read_metastasis_cases(tmp_path, classes=None)
