import os
import shutil

import pytest

from monai_ext.data import InputError, write_text
from monai_ext.data.identity import file_digests, result_record
from monai_ext.data.identity.pending import pending_cases
from monai_ext.data.identity.result_record import JobIdentity, record_results

JOB = JobIdentity("weights", "settings")
INPUTS = {
    "file": {"scan.nii": b"voxels"},
    "dicom_directory": {"scan/1.dcm": b"first", "scan/2.dcm": b"voxels"},
    "metaimage": {"scan.mhd": b"NDims = 3\r\nElementDataFile = other name.raw\r\n", "other name.raw": b"voxels"},
    "metaimage_list": {"scan.mhd": b"ElementDataFile = LIST 2D\na.raw\nb.raw\n", "a.raw": b"", "b.raw": b"voxels"},
    "nrrd_pattern": {"scan.nhdr": b"NRRD0004\ndata file: s%03d.raw 1 2 1\n", "s001.raw": b"", "s002.raw": b"voxels"},
    "imzml": {"scan.imzML": b"<mzML/>", "scan.IBD": b"voxels"},
    "mirax": {"scan.mrxs": b"thumbnail", "scan/Data0000.dat": b"voxels"},
    "hamamatsu": {"scan.vms": b"[Virtual Microscope Specimen]\r\nImageFile=x.jpg\r\n", "x.jpg": b"voxels"},
    "channel_files": {"scan_0000.nii": b"first", "scan_0001.nii": b"voxels"},
}


def write_input(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    channel_paths = sorted(directory.glob("*.nii"))
    case = {"image": directory / next(iter(files)).partition("/")[0]}
    return case | ({"channel_paths": channel_paths} if channel_paths[1:] else {})


def run_job(case, output_dir, job=JOB, suffixes=("pred",)):
    """Resume a job with one case, and return whether it was processed."""
    output_dir.mkdir(exist_ok=True)
    paths = [output_dir / f"scan_{suffix}" for suffix in suffixes]
    with record_results(output_dir, job) as record:
        pending = pending_cases([case], lambda _: paths, resume=True)
        record.start()
        for pending_case in pending:
            record.add_input(pending_case)
            for path in paths:
                write_text(path, "result")
    return bool(pending)


@pytest.mark.parametrize("name", INPUTS)
def test_resume_accepts_copy_and_rejects_changed_data_file(tmp_path, name):
    files = INPUTS[name]
    assert run_job(write_input(tmp_path / "a", files), tmp_path / "out")
    assert not run_job(write_input(tmp_path / "copy", files), tmp_path / "out")
    changed_files = {name: content.replace(b"voxels", b"VOXELS") for name, content in files.items()}
    with pytest.raises(InputError, match="scan_pred came from a different input"):
        run_job(write_input(tmp_path / "b", changed_files), tmp_path / "out")


@pytest.mark.parametrize("suffixes", [("pred",), ("pred", "prob")])
@pytest.mark.parametrize(
    ("field", "message"), [("weights", "another model"), ("settings", "other settings"), ("input_settings", "settings")]
)
def test_other_job_is_rejected_until_its_results_are_deleted(tmp_path, field, message, suffixes):
    case, other_job = write_input(tmp_path, INPUTS["file"]), JOB._replace(**{field: "other"})
    run_job(case, tmp_path / "out")
    with pytest.raises(InputError, match=message):
        run_job(case, tmp_path / "out", other_job, suffixes)
    (tmp_path / "out/scan_pred").unlink()
    assert run_job(case, tmp_path / "out", other_job, suffixes)
    assert not run_job(case, tmp_path / "out", other_job, suffixes)


def test_file_without_record_is_not_a_result(tmp_path):
    write_text(tmp_path / "out/scan_pred", "unrelated")
    with pytest.raises(InputError, match="no record"):
        run_job(write_input(tmp_path, INPUTS["file"]), tmp_path / "out")


def test_deleted_input_matches_only_by_its_path(tmp_path):
    case = write_input(tmp_path / "a", INPUTS["file"])
    run_job(case, tmp_path / "out")
    shutil.rmtree(tmp_path / "a")
    assert not run_job(case, tmp_path / "out")
    with pytest.raises(InputError, match="different input"):
        run_job({"image": tmp_path / "b/scan.nii"}, tmp_path / "out")


def test_summary_table_rejects_input_under_second_name(tmp_path):
    case = write_input(tmp_path, INPUTS["file"])
    run_job(case, tmp_path / "out")
    with record_results(tmp_path / "out", JOB) as record:
        record.schedule_result(tmp_path / "out/ward/scan_pred", case)
        record.verify_other_results()
        with pytest.raises(InputError, match="listed twice"):
            record.start()


def test_entries_of_killed_rank_are_merged(tmp_path):
    case = write_input(tmp_path, INPUTS["file"])
    run_job(case, tmp_path / "out")
    rank_path = (tmp_path / "out/.results").rename(tmp_path / "out/.results-1")
    rank_path.write_bytes(rank_path.read_bytes() + b'{"format_version": 1, "out')
    assert not run_job(case, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == [".results", "scan_pred"]
    assert str(tmp_path) not in (tmp_path / "out/.results").read_text()


def test_large_slide_is_sampled_and_modified_content_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr(file_digests, "CHUNK_BYTES", 16)
    case = write_input(tmp_path, {"scan.svs": b"header"})
    os.truncate(case["image"], 2**27)
    run_job(case, tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(result_record, "compute_files_digest", None)  # an unchanged file is not read again
        assert not run_job(case, tmp_path / "out")
    with case["image"].open("rb+") as file:
        file.seek(1000)
        file.write(b"edited")
    os.utime(case["image"], (1, 1))
    with pytest.raises(InputError, match="modified"):
        run_job(case, tmp_path / "out")
    case["image"].unlink()
