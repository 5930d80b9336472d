import numpy as np
import pytest

from monai_ext.data import InputError, read_cases, read_inputs, read_mask, read_scan
from monai_ext.data.identity.file_digests import list_input_files
from tests.data.datalist.case_files import get_skipped_files
from tests.data.dicom_files import VOXELS, build_item, write_segmentation, write_series, write_structure_set

SLICES = VOXELS[:2]


def write_label(path, series_uid, modality="SEG", **attributes):
    series = [build_item(SeriesInstanceUID=series_uid)]
    if modality == "SEG":
        return write_segmentation(path, SLICES > 0, [0, 1], ReferencedSeriesSequence=series, **attributes)
    study = build_item(RTReferencedSeriesSequence=series)
    frame = build_item(FrameOfReferenceUID="2.25.200", RTReferencedStudySequence=[study])
    return write_structure_set(path, {"a": [(0, [(0, 0), (2, 0), (2, 2)])]}, ReferencedFrameOfReferenceSequence=[frame])


@pytest.mark.parametrize("modality", ["SEG", "RTSTRUCT"])
def test_labels_pair_with_the_series_that_they_reference(tmp_path, caplog, modality):
    series = [("a/SE1", "2.25.11"), ("a/SE2", "2.25.12"), ("b", "2.25.13"), ("b", "2.25.14"), ("c", "2.25.15")]
    for index, (directory, uid) in enumerate(series):
        write_series(tmp_path / directory, SLICES, prefix=f"IM{index}_", SeriesInstanceUID=uid, PatientID=directory[0])
    labels = {"a/SE3/1": "2.25.12", "b/RS.dcm": "2.25.14", "contours/7.dcm": "2.25.15", "contours/8.dcm": "2.25.99"}
    for name, uid in labels.items():
        write_label(tmp_path / name, uid, modality)
    actual = [(case["image"], case.get("series"), case["label"], case["patient"]) for case in read_cases(tmp_path)]
    assert actual == [
        (tmp_path / "a/SE2", None, tmp_path / "a/SE3/1", "a"),
        (tmp_path / "b", "2.25.14", tmp_path / "b/RS.dcm", "b"),
        (tmp_path / "c", None, tmp_path / "contours/7.dcm", "c"),
    ]
    assert set(get_skipped_files(caplog, tmp_path)) == {"a/SE1", "b/IM2_001", "contours/8.dcm"}
    assert {case["image"].name for case in read_inputs(tmp_path)} == {"SE1", "SE2", "b", "c"}
    (tmp_path / "list.csv").write_text("image,label\nb,b/RS.dcm\n")
    assert read_cases(tmp_path / "list.csv")[0]["series"] == "2.25.14"


def test_seg_is_preferred_and_two_segs_are_ambiguous(tmp_path):
    write_series(tmp_path / "ct", SLICES, SeriesInstanceUID="2.25.11")
    write_label(tmp_path / "rs.dcm", "2.25.11", "RTSTRUCT")
    write_label(tmp_path / "x.dcm", "2.25.11")
    assert read_cases(tmp_path)[0]["label"] == tmp_path / "x.dcm"
    write_label(tmp_path / "y.dcm", "2.25.11")
    with pytest.raises(InputError, match=r"y.dcm: has the segment 'lesion', as does .*x.dcm"):
        read_cases(tmp_path)


def test_one_seg_per_organ_is_combined(tmp_path):
    for prefix, uid in (("A", "2.25.11"), ("B", "2.25.12")):
        write_series(tmp_path / "export/ct", SLICES, prefix=prefix, SeriesInstanceUID=uid)
    series, expected = [build_item(SeriesInstanceUID="2.25.11")], np.zeros(SLICES.shape, int)
    for index, name in enumerate(("liver", "spleen")):
        expected[index, 2:5, 3:] = index + 1
        segments = [build_item(SegmentNumber=1, SegmentLabel=name)]
        path, frames = tmp_path / f"export/seg/{name}.dcm", expected == index + 1
        write_segmentation(path, frames, [0, 1], SegmentSequence=segments, ReferencedSeriesSequence=series)
    (tmp_path / "list.csv").write_text("image,label\nexport/ct,export/seg\n")
    for source in ("export", "list.csv"):
        (case,) = read_cases(tmp_path / source)
        np.testing.assert_array_equal(read_mask(case["label"], read_scan(case["image"], case["series"])).T, expected)


def test_prediction_does_not_replace_the_annotation(tmp_path):
    write_series(tmp_path / "ct", SLICES, SeriesInstanceUID="2.25.11")
    write_label(tmp_path / "out/ct_pred.seg.dcm", "2.25.11", Manufacturer="monai_ext")
    write_label(tmp_path / "rs.dcm", "2.25.11", "RTSTRUCT")
    assert read_cases(tmp_path)[0]["label"] == tmp_path / "rs.dcm"


def test_broken_reference_uses_the_frame_of_reference_or_raises(tmp_path):
    write_series(tmp_path / "a", SLICES, SeriesInstanceUID="2.25.11")
    write_label(tmp_path / "a.dcm", "2.25.98", "RTSTRUCT")
    assert read_cases(tmp_path)[0]["label"] == tmp_path / "a.dcm"
    write_series(tmp_path / "b", SLICES, SeriesInstanceUID="2.25.12", PatientID="P2", FrameOfReferenceUID="2.25.201")
    write_label(tmp_path / "b/x.dcm", "2.25.99", PatientID="P2")
    with pytest.raises(InputError, match=r"x\.dcm: references none of its patient's series"):
        read_cases(tmp_path)


def test_placeholder_uid_pairs_with_the_nearest_series(tmp_path):
    for name in ("p1", "p2"):
        write_series(tmp_path / name / "ct", SLICES, SeriesInstanceUID="2.25.11")
        write_label(tmp_path / name / "x.dcm", "2.25.11")
    assert [(case["image"].parent.name, case["label"].parent.name) for case in read_cases(tmp_path)] == [
        ("p1", "p1"),
        ("p2", "p2"),
    ]


SERIES = ["s1", "s2", "s3", "s4"]
VISITS = ["pat1/v1", "pat1/v2", "pat2/v1", "pat2/v2"]


@pytest.mark.parametrize(
    ("directories", "attributes", "groups"),
    [
        (SERIES, {"PatientID": ["A7", "B9", "A7", "C1"]}, [0, 1, 0, 3]),
        (VISITS, {"PatientID": ["ANON"] * 4}, [0, 0, 2, 2]),
        (VISITS, {"PatientID": ["123456"] * 4}, [0, 0, 2, 2]),
        (VISITS, {"PatientID": [""] * 4}, [0, 0, 2, 2]),
        (VISITS, {"PatientID": ["A", "B", "C", "D"]}, [0, 0, 2, 2]),
        (VISITS, {"PatientID": ["A", "", "B", "B"]}, [0, 0, 2, 2]),
        (SERIES, {"PatientID": ["A", "Anonymous", "Anonymous", "A"]}, [0, 1, 2, 0]),
        (SERIES, {"PatientID": ["0"] * 4, "PatientName": ["X^1", "X^2", "X^2", "X^3"]}, [0, 1, 1, 3]),
        (SERIES, {"PatientID": [""] * 4, "StudyInstanceUID": ["2.25.7", "2.25.8", "2.25.7", "2.25.9"]}, [0, 1, 0, 3]),
    ],
)
def test_patients_come_from_headers_unless_anonymized(tmp_path, directories, attributes, groups):
    for index, directory in enumerate(directories):
        values = {keyword: column[index] for keyword, column in attributes.items()}
        write_series(tmp_path / directory, SLICES, SeriesInstanceUID=f"2.25.1{index}", **values)
    patients = [case["patient"] for case in read_cases(tmp_path, None)]
    assert list(map(patients.index, patients)) == groups


def test_input_identity_covers_a_nested_series(tmp_path):
    directory = write_series(tmp_path / "study/series", SLICES)
    write_label(tmp_path / "out/x_pred.seg.dcm", "2.25.1")
    assert list_input_files({"image": tmp_path}) == sorted(directory.iterdir())
