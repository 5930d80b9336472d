import json

import pytest
from PIL import Image

from monai_ext.bundle import inspect_data
from monai_ext.data import write_csv, write_json, write_mesh
from monai_ext.phantoms import arch_phantom
from tests.data.dicom_files import VOXELS, write_segmentation, write_series


def test_split_equals_that_of_training(phantoms, trained_run):
    summary, expected = inspect_data(phantoms), json.loads((trained_run / "split.json").read_text())
    assert (summary.bundle, summary.classes, summary.errors) == ("lesion_2d_segmentation", ["lesion"], [])
    for split in ("train", "val"):
        actual = [case.images[0].name for case in summary.cases if case.split == split]
        assert actual == [entry["file"] for entry in expected[split]]


def test_export_prints_series_spacing_and_skipped_files(command, tmp_path):
    for index in range(2):
        identity = {"PatientID": f"MRN{index}", "StudyInstanceUID": f"2.25.10{index}"}
        write_series(tmp_path / f"export/{index}/ct", SeriesInstanceUID=f"2.25.3{index}", **identity)
        write_series(tmp_path / f"export/{index}/scout", VOXELS[:1], ImageType=("ORIGINAL", "PRIMARY", "LOCALIZER"))
        write_segmentation(tmp_path / f"export/{index}/seg.dcm", VOXELS[:1] > VOXELS[0].mean(), [0], **identity)
    (tmp_path / "export/README.txt").write_text("notes")
    lines = [" ".join(line.split()) for line in command("inspect", "export").splitlines()]
    assert {
        "0/ct 0/seg.dcm MRN0 val 11 x 9 x 6 0.8 x 0.7 x 2.5 mm lesion",
        "1/ct MRN1 series 1 CT (6 files) 2.25.31",
        "0/scout/IM001 localizer",
        "README.txt volume_vnet_segmentation does not use this .txt file as an image or a label",
        "lesion 1 1",
        "Data: 2 cases of 2 patients; skipped files: 3",
        "Spacing: 0.8 x 0.7 x 2.5 mm",
    } <= set(lines)


def test_error_is_printed_after_what_is_known(command, tmp_path):
    for name in ("ann/1", "ann/2", "bob/1"):
        for suffix in ("", "_mask"):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            Image.linear_gradient("L").point(lambda value: 255 * (value > 99)).save(tmp_path / f"{name}{suffix}.png")
    assert "which part of 'ann/1' is the patient" in command("inspect", ".", code=1)
    output = command("inspect", ".", "--set", "patient_pattern=([^/]+)/[^/]+$", "--fold", "2/2")
    assert "Data: 3 cases of 2 patients" in output


@pytest.mark.parametrize(
    ("directories", "bundle"), [("01", "lymph_node_metastasis_wsi"), (".", "lesion_2d_segmentation")]
)
def test_images_without_masks_are_listed(tmp_path, directories, bundle):
    for index in range(4):
        path = tmp_path / directories[index % len(directories)] / f"patch{index}.png"
        path.parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 6)).save(path)
    summary = inspect_data(tmp_path)
    assert (summary.bundle, summary.errors, [case.size for case in summary.cases]) == (bundle, [], ["8 x 6"] * 4)
    assert summary.classes == (["normal", "tumor"] if directories == "01" else [])


def test_meshes_list_their_teeth(tmp_path):
    mesh, labels = arch_phantom("upper", 0, 1.5)
    write_mesh(tmp_path / "a.ply", mesh)
    write_json(tmp_path / "a.json", {"labels": labels.tolist()})
    summary = inspect_data(tmp_path)
    assert summary.classes == [str(number) for number in sorted(set(labels.tolist()) - {0})]
    assert summary.errors == ["2 folds require at least 2 patients, but the data has 1"]


def test_spectra_list_their_classes(tmp_path):
    for index, name in enumerate(["a", "a", "b", "b"]):
        rows = [{"m/z": 1000 + step, "intensity": 1 + step % 7} for step in range(200)]
        write_csv(tmp_path / name / f"sample{index}.csv", rows)
    summary = inspect_data(tmp_path)
    assert (summary.bundle, summary.classes) == ("msi_tumor_classification", ["a", "b"])
    assert summary.cases[0].size == "1 spectrum, m/z 1000 to 1199"
