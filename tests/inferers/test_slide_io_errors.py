"""Recovery from SIGKILL and from write errors during a batch of slides."""

import csv
import errno
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

from monai_ext.bundle import infer_bundle
from monai_ext.data import InputError, write_pyramid
from monai_ext.inferers import SlideHeatmapInferer, normalize_files
from monai_ext.networks import OrientedPatchNet
from monai_ext.phantoms import slide_phantom
from monai_ext.transforms import MacenkoNormalize

resource = pytest.importorskip("resource")
FULL_DEVICE = Path("/dev/full")


def normalize_slides(slides, output_directory, resume=False):
    normalize_files(MacenkoNormalize(), slides, output_directory, resume=resume)


def detect_metastases(slides, output_directory, resume=False):
    infer_bundle(
        "lymph_node_metastasis_wsi", slides, output_directory, {"resume": resume, "use_crf": False, "device": "cpu"}
    )


def kill_process(file):
    file.filehandle.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def limit_file_size(file):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("slides") / f"a_node_{node}.tif" for node in range(2)]
    for seed, path in enumerate(paths):
        write_pyramid(path, (96, 300), lambda *_, seed=seed: slide_phantom((96, 300), seed=seed), (0.97, 0.97))
    return paths


@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.parametrize(
    ("inject_failure", "expected_exit_code"), [(kill_process, -signal.SIGKILL), (limit_file_size, errno.EFBIG)]
)
@pytest.mark.parametrize(("job", "suffix"), [(normalize_slides, ".tif"), (detect_metastases, "_heatmap.tif")])
def test_interruption_leaves_no_partial_file_and_keeps_completed_slides(
    slides, tmp_path, job, suffix, inject_failure, expected_exit_code
):
    first, second = (tmp_path / f"a_node_{node}{suffix}" for node in range(2))

    def run_until_failure():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        write = tifffile.TiffWriter.write

        def write_with_failure(file, *arguments, **options):
            if first.exists():
                inject_failure(file)
            return write(file, *arguments, **options)

        tifffile.TiffWriter.write = write_with_failure
        try:
            job(slides, tmp_path)
        except Exception as error:
            while error.__cause__:  # MONAI wraps it
                error = error.__cause__
            os._exit(error.errno if error.filename == str(second) else 1)

    (process := multiprocessing.get_context("fork").Process(target=run_until_failure)).start()
    process.join()
    assert process.exitcode == expected_exit_code
    assert not second.exists()
    mtime_ns = first.stat().st_mtime_ns
    job(slides, tmp_path, resume=True)
    assert first.stat().st_mtime_ns == mtime_ns
    assert all(np.isfinite(tifffile.imread(path)).all() for path in (first, second))
    assert [path.name for path in tmp_path.glob(".*")] == [".results"]
    if job is detect_metastases:
        assert [row["slides"] for row in csv.DictReader((tmp_path / "patients.csv").read_text().splitlines())] == ["2"]


@pytest.mark.skipif(not FULL_DEVICE.exists(), reason="needs /dev/full")
@torch.no_grad()
def test_full_temporary_directory_error_names_tmpdir(slides, monkeypatch):
    monkeypatch.setattr("monai_ext.inferers.metastasis.heatmap.TemporaryFile", lambda: FULL_DEVICE.open("r+b"))
    with pytest.raises(InputError, match=r"No space left .* TMPDIR"):
        SlideHeatmapInferer(0.97, features=5)(slides[0], OrientedPatchNet())
