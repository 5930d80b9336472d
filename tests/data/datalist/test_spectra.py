import json

import pytest
from shapely.geometry import box, mapping

from monai_ext.data import (
    InputError,
    plan_spectra_training,
    read_spectra_cases,
    read_spectra_inputs,
)
from tests.data.spectra_files import TABLE, write_section, write_text, write_text_spectrum


def test_real_tables_are_read_and_validated(real_data):
    directory = real_data / "msi_us"
    with pytest.raises(InputError, match="table is 0-based"):
        read_spectra_cases(directory / "imzml_writers/i2nca/combined_pc_roi.tsv")
    cases = read_spectra_cases(directory / "tma_tumor_stroma/annotation_40pixel.tabular", patient_column="TMA_Batch")
    assert [len(case["pixels"]) for case in cases] == [5, 8, 6, 11, 10]
    assert len(plan_spectra_training(cases, cases)["axis"]["peaks"].split()) == 388
    assert len(read_spectra_inputs(directory / "breast_seldi")) == 126


def test_cases_are_found_in_directories_and_lists(tmp_path):
    for name, table in [("p1", "p1.csv"), ("p2", "p2_labels.tsv"), ("p3", "labels/p3.csv")]:
        write_section(tmp_path / "tables" / f"{name}.imzML")
        write_text(tmp_path / "tables" / table, TABLE)
    write_text(tmp_path / "tables" / "._p1.imzML", "")
    write_text(tmp_path / "tables" / "notes.txt", "hello")
    write_text(tmp_path / "tables" / "clinic.csv", "who,age\np1,50\n")
    write_text(tmp_path / "tables" / "p1.csv", TABLE.replace("1,1,a", "1,1,"))
    assert [(case["patient"], case["label"]) for case in read_spectra_cases(tmp_path / "tables")] == [
        (name, "a + b") for name in ("p1", "p2", "p3")
    ]
    for file_name in ("p2.imzML", "p2_labels.tsv"):
        assert [case["name"] for case in read_spectra_cases(tmp_path / "tables" / file_name)] == ["p2"]

    write_text_spectrum(tmp_path / "a/p4.csv"), write_section(tmp_path / "b/p5.imzML")
    list_path = write_text(
        tmp_path / "list.csv", "image,label\na/p4.csv,A\nb/p5.imzML,b\ntables/p1.imzML,tables/p1.csv\n"
    )
    cases = read_spectra_cases(list_path)
    assert [len(case["pixels"]) for case in cases] == [1, 12, 11]
    assert len(plan_spectra_training(cases, cases)["classes"]) == 2
    names = ["a/p4", "b/p5", "tables/p1", "tables/p2", "tables/p3"]
    assert [case["name"] for case in read_spectra_inputs([list_path, tmp_path / "a/p4.csv"])] == names[:3]
    assert [case["name"] for case in read_spectra_inputs(tmp_path)] == names


def test_all_errors_are_reported_together(tmp_path):
    write_section(tmp_path / "x/a.imzML").ibd_path.unlink()
    write_text(tmp_path / "y/b.csv", "")
    write_text_spectrum(tmp_path / "y/c.csv")
    with pytest.raises(InputError, match=r"(?s)2 errors.*a\.ibd.*b\.csv"):
        read_spectra_cases(tmp_path)


def test_table_cannot_split_patient_with_two_files(tmp_path):
    write_section(tmp_path / "a.imzML"), write_section(tmp_path / "b.imzML")
    write_text(tmp_path / "t.csv", "x,y,label,subject\n1,1,a,left\n4,3,b,right\n")
    rows = "image,label,patient\na.imzML,t.csv,A\nb.imzML,a,"
    assert [case["patient"] for case in read_spectra_cases(write_text(tmp_path / "l.csv", rows + "B"))] == [
        "left",
        "right",
        "B",
    ]
    with pytest.raises(InputError, match=r"t\.csv: names several patients"):
        read_spectra_cases(write_text(tmp_path / "l.csv", rows + "A"))


def test_unrecognized_column_that_links_files_is_rejected(tmp_path):
    for name, block in {"north": "B17", "south": "B17", "east": "B18"}.items():
        write_section(tmp_path / f"{name}.imzML")
        write_text(tmp_path / f"{name}.csv", f"x,y,label,block\n1,1,a,{block}\n4,3,b,{block}\n")
    with pytest.raises(InputError, match="column 'block'"):
        read_spectra_cases(tmp_path)
    assert len({case["patient"] for case in read_spectra_cases(tmp_path, patient_column="block")}) == 2


def test_polygons_label_the_pixels_whose_centers_they_contain(tmp_path):
    def write_boxes(**boxes):
        features = [
            {"geometry": mapping(box(*bounds)), "properties": {"classification": {"name": name}}}
            for name, bounds in boxes.items()
        ]
        write_text(tmp_path / "a_tic.geojson", json.dumps({"features": features}))

    section = write_section(tmp_path / "a.imzML")
    write_boxes(stroma=(0, 0, 2.4, 3), tumor=(1, 1.2, 2, 2))
    for source in (tmp_path, write_text(tmp_path / "lists/l.csv", "image,label\n../a.imzML,../a_tic.geojson\n")):
        (case,) = read_spectra_cases(source)
        assert section.coordinates[case["pixels"], :2].tolist() == [[x, y] for x in (1, 2) for y in (1, 2, 3)]
        assert case["pixel_labels"].tolist() == ["stroma"] * 4 + ["tumor", "stroma"]
    write_boxes(stroma=(0, 0, 24, 30))
    with pytest.raises(InputError, match="original size, 4 x 3 pixels"):
        read_spectra_cases(tmp_path)
