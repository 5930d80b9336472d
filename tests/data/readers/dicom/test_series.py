import shutil

import numpy as np
import pytest
from pydicom import uid

from monai_ext.data import InputError, list_dicom_series, read_cases, read_inputs, read_scan
from monai_ext.data.readers.scans import read_case_scan
from monai_ext.transforms import LoadScand
from tests.data.dicom_files import (
    AXIAL,
    OBLIQUE,
    VOXELS,
    build_item,
    write_file,
    write_radiograph,
    write_segmentation,
    write_series,
    write_structure_set,
)


def write_accessories(directory):
    """Write what a PACS exports beside the series 2.25.1."""
    write_structure_set(directory / "RS.dcm", {})
    write_file(directory / "SR", SOPClassUID=uid.BasicTextSRStorage, Modality="SR", SeriesInstanceUID="2.25.4")
    write_file(directory / "DICOMDIR", SOPClassUID=uid.MediaStorageDirectoryStorage, SeriesInstanceUID=None)
    write_series(directory, VOXELS[:1], OBLIQUE, prefix="LOC", ImageType=("ORIGINAL", "PRIMARY", "LOCALIZER"))
    write_file(directory / "DOSE", VOXELS[0], SOPClassUID=uid.SecondaryCaptureImageStorage, SeriesInstanceUID="2.25.5")
    write_series(directory, prefix="RD", SOPClassUID=uid.RTDoseStorage, SeriesInstanceUID="2.25.6")
    write_series(directory, prefix="BOLUS", ImagePositionPatient=(0, 0, 0), SeriesInstanceUID="2.25.7")
    planes = {"ImageOrientationPatient": [AXIAL, (0, 1, 0, 0, 0, -1), (1, 0, 0, 0, 0, -1)]}
    write_series(directory, VOXELS[:3], per_slice=planes, prefix="PLAN", SeriesInstanceUID="2.25.8")
    (directory / "README.TXT").write_text("viewer")


@pytest.mark.parametrize("subdirectory", ["", "PAT/STUDY/SERIES"])
def test_only_volume_of_an_export_is_read(tmp_path, subdirectory):
    write_series(tmp_path / subdirectory)
    write_accessories(tmp_path)
    np.testing.assert_array_equal(read_scan(tmp_path).values[0].T, VOXELS)
    contents = {series.files[0].name: series.content for series in list_dicom_series(tmp_path)}
    others = dict.fromkeys(("SR", "LOC001", "DOSE", "RD001", "BOLUS001", "PLAN001"), "other")
    assert contents == {"IM001": "volume", "RS.dcm": "labels", **others}


@pytest.fixture(scope="module")
def study_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    for number, (modality, description) in enumerate([("MR", "T1"), ("MR", "T1 post"), ("PT", "WB AC")], 1):
        attributes = {"Modality": modality, "SeriesDescription": description, "SeriesNumber": number}
        write_series(directory, VOXELS + number, prefix=f"S{number}", SeriesInstanceUID=f"2.25.{number}", **attributes)
    return directory


@pytest.mark.parametrize(("selector", "number"), [(2, 2), ("3", 3), ("2.25.1", 1), ("t1", 1), ("POST", 2), ("PT", 3)])
def test_selector_chooses_one_series(study_dir, selector, number):
    np.testing.assert_array_equal(read_scan(study_dir, selector).values[0].T, VOXELS + number)


@pytest.mark.parametrize(("selector", "count"), [(None, 3), ("MR", 2), ("FLAIR", 0), (7, 0)])
def test_ambiguous_selector_lists_the_series(study_dir, selector, count):
    with pytest.raises(
        InputError, match=rf"(?s)got {count}; set series .*series 2 MR 'T1 post' \(6 files\), UID 2.25.2"
    ):
        read_scan(study_dir, selector)


def test_series_with_a_gap_is_not_replaced_by_another(tmp_path):
    (write_series(tmp_path) / "IM003").unlink()
    write_series(tmp_path, prefix="B", SeriesInstanceUID="2.25.9")
    with pytest.raises(InputError, match=r"(?s)got 2.*slice spacing is not uniform"):
        read_scan(tmp_path)


def test_series_is_joined_across_directories_unless_positions_repeat(tmp_path):
    for path in list(write_series(tmp_path / "split").iterdir()):
        (directory := path.with_name(f"part{int(path.name[2:]) // 2}")).mkdir(exist_ok=True)
        path.rename(directory / path.name)
    np.testing.assert_array_equal(read_scan(tmp_path / "split").values[0].T, VOXELS)
    for name in ("a", "b"):
        write_series(tmp_path / "cases" / name)
    assert [series.path.name for series in list_dicom_series(tmp_path / "cases")] == ["a", "b"]


def test_listing_has_patients_references_and_reasons(tmp_path):
    write_series(tmp_path, SeriesDescription="Thorax")
    references = [build_item(SeriesInstanceUID="2.25.1")]
    write_segmentation(tmp_path / "SEG", VOXELS[:1] > 0, [0], ReferencedSeriesSequence=references)
    for name in ("XR1", "XR2"):
        write_radiograph(tmp_path / name, PatientID="P2", SeriesInstanceUID="2.25.9")
    volume, labels, radiographs = list_dicom_series(tmp_path)
    assert (volume.description, volume.patient_id, volume.reason, volume.path) == ("Thorax", "P1", "", tmp_path)
    assert (labels.modality, labels.referenced_series) == ("SEG", ("2.25.1",))
    assert (radiographs.patient_id, radiographs.reason) == ("P2", "2D images without positions")
    with pytest.raises(InputError, match="SEG: is a DICOM segmentation, not an image"):
        read_scan(tmp_path / "SEG")


def test_series_setting_selects_inputs_in_flat_and_nested_exports(tmp_path, study_dir, caplog):
    shutil.copytree(study_dir, tmp_path / "flat")
    write_accessories(tmp_path / "flat")
    for number, description in enumerate(("T1", "T1 post"), 1):
        attributes = {"PatientID": "P2", "SeriesDescription": description, "SeriesInstanceUID": f"2.25.2{number}"}
        write_series(tmp_path / "nested" / f"SE{number}", VOXELS - number, **attributes)
    flat, nested = map(LoadScand("image"), read_inputs(tmp_path, series="T1"))
    np.testing.assert_array_equal(flat["image"][0].numpy().T, VOXELS + 1)
    np.testing.assert_array_equal(nested["image"][0].numpy().T, VOXELS - 1)
    assert "SE2: does not match series='T1'; skipped" in caplog.text
    assert "LOC001: is no DICOM scan (localizer); skipped" in caplog.text
    with pytest.raises(InputError, match=r"(?s)no DICOM series matches series='FLAIR'.*'T1 post'"):
        read_inputs(tmp_path, series="FLAIR")


@pytest.mark.parametrize("is_list", [False, True])
def test_series_setting_selects_the_training_image(tmp_path, study_dir, is_list):
    shutil.copytree(study_dir, tmp_path / "images" / "case1")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "case1.nii.gz").touch()
    (tmp_path / "cases.csv").write_text("image,label\nimages/case1,labels/case1.nii.gz\n")
    (case,) = read_cases(tmp_path / "cases.csv" if is_list else tmp_path, series="PT")
    np.testing.assert_array_equal(read_case_scan(case).values[0].T, VOXELS + 3)
