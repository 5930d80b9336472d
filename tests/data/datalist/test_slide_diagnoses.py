import pytest

from monai_ext.data import InputError, read_diagnosis_cases, read_diagnosis_inputs

TCGA_NAME = "TCGA-05-4244-01Z-00-DX1.d4ff32cd"
FILES = ["wsi/007.svs", "wsi/S 1.2.ome.tif", f"wsi/uuid/{TCGA_NAME}.svs", "wsi/b.ndpi", "h5_files/b.h5", "patches/b.h5"]


@pytest.fixture
def write_table(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def write_lines(*lines):
        (tmp_path / "table.csv").write_text("\n".join(lines))
        return tmp_path / "table.csv"

    return write_lines


@pytest.mark.parametrize(
    ("slide_id", "expected"),
    [
        *[(slide_id, "wsi/007.svs") for slide_id in ("007", "7", "7.0", "7.00E+00", "007.SVS", r"D:\scans\007.svs")],
        ("s 1.2", "wsi/S 1.2.ome.tif"),
        *[(slide_id, f"wsi/uuid/{TCGA_NAME}.svs") for slide_id in (TCGA_NAME, TCGA_NAME[:23])],
        ("b.ndpi", "wsi/b.ndpi"),
        *[(slide_id, "h5_files/b.h5") for slide_id in ("b", "b.svs", "b.pt")],
    ],
)
def test_slide_id_finds_its_file(slide_id, expected, write_table, tmp_path):
    (case,) = read_diagnosis_inputs(write_table("Slide ID", slide_id))
    assert case["image"] == tmp_path / expected


def test_directory_settings_select_the_file_type(write_table, tmp_path):
    table = write_table("slide_id,label", "b.ndpi,x")
    assert read_diagnosis_cases(table, feature_dir=tmp_path)[0]["image"].suffix == ".h5"
    table = write_table("slide_id,label", "b,x")
    assert read_diagnosis_cases(table, slide_dir=tmp_path)[0]["image"].suffix == ".ndpi"


def test_patients_and_label_spellings(write_table, tmp_path):
    write_table("case_id;slide_id;Diagnosis", "p1;7;Tumor", "p1;b;tumor. ", "p2;S 1.2;Tumor", f"p3;{TCGA_NAME};2.0")
    cases = read_diagnosis_cases(tmp_path)
    assert [case["patient"] for case in cases] == ["p1", "p1", "p2", "p3"]
    assert [case["label"] for case in cases] == ["Tumor", "Tumor", "Tumor", "2"]


def test_named_columns_take_precedence(write_table):
    table = write_table("patient,label,stage", "b.ndpi,x,itc")
    (case,) = read_diagnosis_cases(table, slide_column="patient", label_column="Stage")
    assert (case["image"].name, case["label"]) == ("b.ndpi", "itc")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["slide,label", "S 1,x"], "line 2: slide 'S 1' has no file"),
        (["slide,label", "7,N/A", "b,x"], "line 2: has no label"),
        (["slide,label", "7,x", "007.svs,y"], "with a different label"),
        (["slide,diagnosis,grade", "7,x,1"], "several columns may be the label; set label_column"),
        (["slide,MSI", "7,x"], "set label_column to one of: slide, MSI"),
        (["sample,label", "7,x"], "set slide_column"),
    ],
)
def test_ambiguous_table_is_rejected(lines, message, write_table):
    with pytest.raises(InputError, match=message):
        read_diagnosis_cases(write_table(*lines))


def test_two_files_of_one_id_are_rejected(write_table, tmp_path):
    (tmp_path / "wsi/uuid/007.tif").touch()
    with pytest.raises(InputError, match="matches both"):
        read_diagnosis_cases(write_table("slide,label", "007,x"))
