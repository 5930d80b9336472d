import json

import pytest

from monai_ext.data import InputError, read_cases, read_inputs
from tests.data.datalist.case_files import create_files


def select_fields(cases, root, fields=("image", "label", "patient")):
    return [tuple(str(case.get(field, "")).removeprefix(f"{root}/") for field in fields) for case in cases]


@pytest.fixture
def files(tmp_path):
    create_files(tmp_path, "im/a 1.png", "im/é.png", "m/a 1.png", "m/é.png")
    return tmp_path


CLEAN = "image,label,patient\nim/a 1.png,m/a 1.png,007\nim/é.png,m/é.png,P2\n"
CSV_VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "header case": CLEAN.replace("image,label,patient", " Image ,LABEL,Patient ID"),
    "other names": CLEAN.replace("image,label,patient", "file_name,Mask,subject"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Images,,\nexported today; do not edit\n" + CLEAN,
    "excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "windows paths": CLEAN.replace("/", "\\"),
    "spaces and quotes": CLEAN.replace(",m/a 1.png,", ', "m/a 1.png" , '),
    "extra columns": CLEAN.replace("\n", ",x,\n").replace("patient,x", "patient,notes"),
    "pasted twice": CLEAN + CLEAN,
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variants_give_the_same_cases(files, text):
    (files / "list.CSV").write_bytes(text.encode())
    expected = [("im/a 1.png", "m/a 1.png", "007"), ("im/é.png", "m/é.png", "P2")]
    assert select_fields(read_cases(files / "list.CSV"), files) == expected


def test_absolute_windows_paths_resolve_in_copied_directory(files):
    (files / "list.csv").write_text(f"image,label\nD:\\x\\{files.name}\\im\\a 1.png,D:\\x\\{files.name}\\m\\a 1.png")
    assert read_cases(files / "list.csv")[0]["label"] == files / "m/a 1.png"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b"a,b\n1,2", "no header with a column named 'image'"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (b"image,label\n", "contains no images"),
        (b"image,label\nim/a, 1.png,m/a 1.png", "line 2: has 3 cells"),
        (b"image,label,Label\n", "more than one column"),
        (b"image\nim/a 1.png", "has no labels"),
    ],
)
def test_invalid_csv_error_names_file_and_cause(files, content, cause):
    (files / "list.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"list.csv.*{cause}"):
        read_cases(files / "list.csv")


def test_all_errors_are_reported_together(files):
    create_files(files, "c.png", "d.png", "e.png", "f.png")
    (files / "list.csv").write_text(
        "image,label,patient,split\ngone.png,m/é.png,1,train\nc.png,,2,train\nd.png,m/é.png,,train\n"
        "e.png,m/é.png,4,holdout\nim/é.png,m/é.png,p5,train\nf.png,m/é.png,P5,val\n"
    )

    def inspect_case(case):
        if case["name"] == "f":
            raise InputError("f.png: is corrupt")

    with pytest.raises(InputError) as error:
        read_cases(files / "list.csv", inspect=inspect_case)
    for cause in ("line 2: image 'gone.png' does not", "line 3: has no label", "line 4: has no patient", "'holdout'"):
        assert cause in str(error.value)
    assert "'p5' is in both train and val" in str(error.value)
    assert "is corrupt" in str(error.value)


@pytest.mark.parametrize("spelling", ["7", "7.0", "７", " 007"])
def test_patient_id_spellings_are_merged(files, spelling):
    (files / "list.csv").write_text(CLEAN.replace("P2", spelling))
    assert {case["patient"] for case in read_cases(files / "list.csv")} == {"007"}


def test_whole_numbers_lose_their_decimal_point(files):
    (files / "list.csv").write_text("image;class;patient\nim/a 1.png;1.0;7.0\nim/é.png;0,0;8,0\n")
    assert select_fields(read_cases(files / "list.csv", "class"), files, ("label", "patient")) == [
        ("1", "7"),
        ("0", "8"),
    ]


def test_decathlon_json_gives_patients_and_splits(files):
    content = {
        "labels": {"0": "background"},
        "training": [{"image": "./im/a 1.png", "label": "./m/a 1.png", "patient": 1}],
        "validation": [{"image": ["im/é.png"], "label": "m/é.png", "patient": 2}],
        "test": ["m/é.png"],
    }
    (files / "dataset.json").write_text(json.dumps(content))
    cases = read_cases(files / "dataset.json")
    assert select_fields(cases, files, ("image", "patient", "split")) == [
        ("im/a 1.png", "1", ""),
        ("im/é.png", "2", "val"),
    ]


@pytest.mark.parametrize(
    "pairs",
    [
        [("imagesTr/a.nii.gz", "labelsTr/a.nii.gz"), ("imagesTr/b_0000.nii.gz", "labelsTr/b.nii.gz")],
        [("Images/a.JPG", "Masks/a.png"), ("Images/b.jpg", "Masks/b_mask.png")],
        [("a.tif", "a_mask.tif"), ("b.tif", "b-Segmentation.png")],
        [("image/a.nii", "nodule_mask/a.nii"), ("image/b.nii", "nodule_mask/b.nii")],
        [("p1/image.nrrd", "p1/label.nrrd"), ("p2/image.nrrd", "p2/label.nrrd")],
        [("images/p1/a.png", "masks/p1/a.png"), ("images/p2/a.png", "masks/p2/a.png")],
        [("volume-1.nii", "segmentation-1.nii"), ("volume-2.nii", "segmentation-2.nii")],
    ],
)
def test_directory_layouts_pair_images_with_labels(tmp_path, pairs):
    create_files(tmp_path, *(name for pair in pairs for name in pair))
    create_files(
        tmp_path, ".DS_Store", "Thumbs.db", "notes.txt", "__MACOSX/a.png", "imagesTs/z.nii.gz", "images/._a.png"
    )
    assert select_fields(read_cases(tmp_path), tmp_path, ("image", "label")) == pairs


def test_nested_directories_give_class_and_split(tmp_path):
    create_files(tmp_path, "train/normal/a.png", "train/tumor/b.png", "valid/tumor/c.png")
    cases = read_cases(tmp_path, labels="class")
    assert select_fields(cases, tmp_path, ("label", "split")) == [
        ("normal", "train"),
        ("tumor", "train"),
        ("tumor", "val"),
    ]


def test_numbered_class_directories_are_not_patients(tmp_path):
    create_files(tmp_path, "0/p1_1.png", "0/p2_1.png", "1/p1_2.png", "1/p3_1.png")
    assert [case["patient"] for case in read_cases(tmp_path, labels="class")] == ["p1", "p2", "p1", "p3"]


def test_missing_or_ambiguous_mask_raises_and_unpaired_mask_warns(tmp_path, caplog):
    create_files(tmp_path, "a.png", "a_mask.png", "a_mask.tif", "b.png", "c_mask.png")
    with pytest.raises(InputError, match=r"(?s)could be its mask.*b.png: has no label"):
        read_cases(tmp_path)
    assert "c_mask.png: is named like a mask" in caplog.text


@pytest.mark.parametrize(
    ("names", "patients"),
    [
        (["p1/1.png", "p1/2.png", "p2/1.png"], ["p1", "p1", "p2"]),
        (["case1_s1.png", "case1_s2.png", "case2_s1.png"], ["case1", "case1", "case2"]),
        (["T2_case1_1.png", "T2_case1_2.png", "T2_case2_1.png"], ["T2_case1", "T2_case1", "T2_case2"]),
        (["benign/x1.png", "benign/x2.png", "malignant/x3.png"], ["x1", "x2", "x3"]),
        (["ann/slice_0.png", "ann/slice_1.png", "bob/slice_0.png"], ["ann", "ann", "bob"]),
        (["ann/t1.png", "bob/t1.png"], ["ann", "bob"]),
        (["T1/001.png", "T1/002.png", "T2/001.png"], ["001", "002", "001"]),
        (["2021/p01.png", "2021/p02.png", "2022/p01.png"], ["p01", "p02", "p01"]),
        ([f"{name}_{count}.png" for name in "abcde" for count in (0, 1)], list("aabbccddee")),
        ([f"slide{name}_0_{x}.png" for name in "ABCDE" for x in (0, 256)], [f"slide{name}" for name in "AABBCCDDEE"]),
    ],
)
def test_patients_are_inferred_from_paths(tmp_path, names, patients):
    create_files(tmp_path, *names)
    assert [case["patient"] for case in read_cases(tmp_path, labels=None)] == patients


def test_ambiguous_layout_error_suggests_valid_pattern(tmp_path):
    create_files(tmp_path, "ann/1.png", "ann/2.png", "bob/1.png")
    with pytest.raises(InputError, match="either name could be the patient ID") as error:
        read_cases(tmp_path, labels=None)
    suggested_pattern = str(error.value).partition("patient_pattern='")[2].partition("'")[0]
    assert [case["patient"] for case in read_cases(tmp_path, None, suggested_pattern)] == ["ann", "ann", "bob"]


def test_inferred_patients_are_scoped_by_lab(tmp_path):
    create_files(tmp_path, "a/1.png", "a/2.png", "b/1.png")
    (tmp_path / "tiles.csv").write_text("image,lab\na/1.png,UMC\na/2.png,umc\nb/1.png,Leeds\n")
    assert [case["patient"] for case in read_cases(tmp_path / "tiles.csv", None)] == ["UMC/1", "UMC/2", "Leeds/1"]


@pytest.mark.parametrize(
    ("image", "label", "split"),
    [
        ("p1/ct.nii.gz", "p1/mask.nii.gz", None),
        ("img/img0001.nii.gz", "label/label0001.nii.gz", None),
        ("imagesVa/a.nii.gz", "labelsVa/a.nii.gz", "val"),
        ("test_set/images/a.png", "test_set/masks/a.png", "test"),
        ("DUTS-TE/DUTS-TE-Image/a.jpg", "DUTS-TE/DUTS-TE-Mask/a.png", "test"),
    ],
)
def test_public_dataset_layouts_are_recognized(tmp_path, image, label, split):
    create_files(tmp_path, image, label)
    (case,) = read_cases(tmp_path)
    assert (case["image"], case["label"], case.get("split")) == (tmp_path / image, tmp_path / label, split)


def test_inputs_include_image_with_mask_suffix_and_exclude_output_directory(tmp_path):
    create_files(tmp_path, "cat.jfif", "wine label.jpg", "out/cat.jfif")
    assert [case["name"] for case in read_inputs(tmp_path, output_dir=tmp_path / "out")] == ["cat", "wine label"]


def test_patient_pattern_extracts_id_or_raises(tmp_path):
    create_files(tmp_path, "1_ann.png", "2_ann.png", "3_bob.png")
    assert [case["patient"] for case in read_cases(tmp_path, None, r"_(\w+)")] == ["ann", "ann", "bob"]
    with pytest.raises(InputError, match=r"1_ann.png: does not match"):
        read_cases(tmp_path, None, "bob")


def test_inputs_get_distinct_names_and_skip_masks_and_predictions(tmp_path):
    create_files(tmp_path, "a/x.png", "a/x_mask.png", "a/x_pred.png", "b/X.png", "b/y.png", "b/y.tif", "a_x.png")
    cases = read_inputs([tmp_path, tmp_path / "a/x.png", tmp_path / "missing.png"])
    assert len(cases) == len({case["name"].lower() for case in cases}) == 6
    assert {"a_x", "missing", "b/y_png", "b/y_tif"} <= {case["name"] for case in cases}


@pytest.mark.parametrize(("name", "cases", "patients"), [("lgg_brain_mr", 212, 53), ("lidc_nodule_ct", 183, 110)])
def test_real_datasets_have_expected_counts(real_data, name, cases, patients):
    actual = read_cases(real_data / "segmentation" / name)
    assert (len(actual), len({case["patient"] for case in actual})) == (cases, patients)


def test_channel_files_are_joined_in_directory_and_list(tmp_path):
    for name in ("imagesTr/B_00002_0000.nii", "imagesTr/B_00002_0001.nii", "labelsTr/B_00002.nii"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for label, files in {"labelsTr/B_00002.nii": 2, "imagesTr/B_00002_0000.nii": None}.items():
        (tmp_path / "cases.csv").write_text(f"image,label\nimagesTr/B_00002_0000.nii,{label}\n")
        assert [case.get("channel_files") for case in read_cases(tmp_path / "cases.csv")] == [files]
    assert [case["channel_files"] for case in read_cases(tmp_path)] == [2]
