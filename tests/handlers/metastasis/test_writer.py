import csv
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from ignite.engine import Engine

from monai_ext.data import InputError, SlideHeatmap
from monai_ext.handlers import MetastasisWriter
from monai_ext.inferers import SlideAnalysis
from tests.released.releases import RELEASES

HEATMAP = SlideHeatmap(np.ones((20, 20), np.float32), np.ones((20, 20), bool), np.full(2, 16), np.ones(2), (320, 320))


def create_case(path, patient="-Jane Doe"):
    """Create a slide file with unique content. The writer only hashes it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(str(path))
    return {"image": path, "name": path.stem, "patient": patient, "is_slide": True}


def run_writer(output_directory, cases, heatmap=HEATMAP, **options):
    """Write `heatmap` for each pending case, and return the names of those cases."""
    writer = MetastasisWriter(output_directory, cases, **options)
    engine = Engine(lambda _, case: SlideAnalysis()({**case, "heatmap": heatmap}))
    writer.attach(engine)
    if pending := writer.pending():
        engine.run(pending)
    return [case["name"] for case in pending]


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def cases(tmp_path):
    return [create_case(tmp_path / "oncology_ward" / f"-mrn4711_node_{node}.svs") for node in range(2)]


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def test_heatmaps_contain_no_path_name_or_patient(cases, output_directory):
    run_writer(output_directory, cases, probabilities=True)
    paths = list(output_directory.glob("*.tif"))
    assert len(paths) == 4
    for path in paths:
        assert not [text for text in (b"oncology_ward", b"mrn4711", b"Jane") if text in path.read_bytes()]


def test_resume_rejects_different_slide_with_same_name(cases, output_directory, tmp_path):
    run_writer(output_directory, cases)
    other_case = create_case(tmp_path / "other" / cases[0]["image"].name)
    cases[0]["image"].unlink()
    with pytest.raises(InputError, match="different slide with the same name"):
        run_writer(output_directory, [other_case], resume=True)


def test_resume_recognizes_moved_slide(cases, output_directory, tmp_path):
    run_writer(output_directory, cases[:1])
    cases[0]["image"] = cases[0]["image"].rename(tmp_path / cases[0]["image"].name)
    assert run_writer(output_directory, cases, resume=True) == [cases[1]["name"]]
    images = [row["image"] for row in read_rows(output_directory / "slides.csv")]
    assert images == [str(case["image"]) for case in cases]


def test_resume_keeps_completed_slide_that_is_not_an_input(cases, output_directory, tmp_path):
    run_writer(output_directory, cases[:1])
    run_writer(output_directory, cases[1:], resume=True)
    run_writer(tmp_path / "expected", cases)
    for name in ("slides.csv", "patients.csv", "camelyon17.csv"):
        assert (output_directory / name).read_text() == (tmp_path / "expected" / name).read_text()


def test_heatmap_without_input_or_table_row_is_rejected(cases, output_directory):
    run_writer(output_directory, cases[:1])
    (output_directory / "slides.csv").unlink()
    with pytest.raises(InputError, match=r"mrn4711_node_0_heatmap\.tif: its slide is in neither"):
        run_writer(output_directory, cases[1:], resume=True)
    run_writer(output_directory, cases, resume=True)
    assert [row["slides"] for row in read_rows(output_directory / "patients.csv")] == ["2"]


@pytest.fixture
def released(tmp_path):
    """The output directory of a format 1 release, and the case of its first slide, whose heatmap stores the path."""
    RELEASES[0].extract_archives(tmp_path, "expected")
    directory = tmp_path / "expected/lymph_node_metastasis_wsi"
    case = create_case(tmp_path / "slides/patient_004_node_0.tif", "patient_004")
    description = json.loads(tifffile.tiffcomment(path := directory / "patient_004_node_0_heatmap.tif"))
    description["slide"]["image"] = str(case["image"])
    tifffile.tiffcomment(path, json.dumps(description))
    return SimpleNamespace(directory=directory, case=case)


def test_resume_reads_released_heatmaps(released, cases):
    expected = read_rows(released.directory / "patients.csv")
    (released.directory / "slides.csv").unlink()
    assert run_writer(released.directory, [released.case, cases[0]], resume=True) == [cases[0]["name"]]
    assert read_rows(released.directory / "patients.csv")[1:] == [row | {"reason": ""} for row in expected]


def test_released_heatmap_rejects_different_slide_with_same_name(released, tmp_path):
    other_case = create_case(tmp_path / "other/patient_004_node_0.tif")
    with pytest.raises(InputError, match="different slide with the same name"):
        run_writer(released.directory, [other_case], resume=True)


def test_newer_heatmap_format_is_rejected(cases, output_directory):
    run_writer(output_directory, cases)
    tifffile.tiffcomment(next(output_directory.glob("*_heatmap.tif")), json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="format_version 99"):
        run_writer(output_directory, cases, resume=True)


def test_rejected_slide_leaves_its_patient_unstaged_after_resume(cases, output_directory):
    run_writer(output_directory, cases[:1], replace(HEATMAP, rejection="no H&E tissue detected"))
    run_writer(output_directory, cases, resume=True)
    slides, (patient,) = (read_rows(output_directory / name) for name in ("slides.csv", "patients.csv"))
    assert [(row["class"], row["probability"]) for row in slides] == [("", ""), ("micro", "1.0")]
    assert (patient["stage"], patient["reason"].endswith("node_0: no H&E tissue detected")) == ("", True)
    assert read_rows(output_directory / "camelyon17.csv") == []
