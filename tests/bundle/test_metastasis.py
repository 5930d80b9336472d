import csv
import json
import shutil

import monai.bundle
import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.bundle import evaluate_bundle, find_bundle, infer_bundle, train_bundle
from monai_ext.data import InputError, read_outlines
from monai_ext.inferers import SlideHeatmapInferer
from monai_ext.metrics import read_camelyon17
from monai_ext.phantoms import slide_phantom, write_slide_phantoms
from tests.slide_files import write_slide

BUNDLE = "lymph_node_metastasis_wsi"
SMALL_SETTINGS = {"network_def#channels": [16, 32, 32, 64], "batch_size": 16}  # of the preset "compact"


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_slide_phantoms(tmp_path_factory.mktemp("slides"), patients=6).parent


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, data_directory):
    settings = {**SMALL_SETTINGS, "epochs": 1, "steps_per_epoch": 120, "validation_patches": 10, "mpp": 0.5}
    train_bundle(
        BUNDLE, data_directory / "cases.csv", run_directory := tmp_path_factory.mktemp("run"), "compact", settings
    )
    return run_directory


@pytest.fixture(scope="module")
def patch_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("patches")
    for name, lesions in {"normal": [], "tumor": [(250, 250, 400, 400)]}.items():
        (directory / name).mkdir()
        pixels = np.moveaxis(slide_phantom((500, 500), lesions), 0, -1)
        for index in range(10):
            Image.fromarray(pixels[60 + 25 * index :, 100:][:96, :96]).save(directory / name / f"{name}{index}.png")
    return directory


def test_inference_writes_heatmaps_lesions_and_stages(run_directory, data_directory, tmp_path):
    infer_bundle(
        run_directory,
        sorted(data_directory.glob("patient_00[345]*.tif")),
        tmp_path,
        {"probabilities": True, "use_crf": True},
    )
    stages = {"patient_003": "pN1mi", "patient_004": "pN1", "patient_005": "pN0(i+)"}
    assert {row["patient"]: row["stage"] for row in read_rows(tmp_path / "patients.csv")} == stages
    assert read_camelyon17(tmp_path / "camelyon17.csv")[0] == stages
    assert [row["class"] for row in read_rows(tmp_path / "slides.csv")][:2] == ["micro", "negative"]
    predicted, expected = map(
        read_outlines, [tmp_path / "patient_004_node_0_lesions.geojson", data_directory / "patient_004_node_0.xml"]
    )
    assert predicted.intersection(expected).area > 0.75 * predicted.union(expected).area
    (lesion,) = read_rows(tmp_path / "patient_004_node_0_lesions.csv")
    assert float(lesion["diameter_mm"]) == pytest.approx(2.2, abs=0.1)
    heatmap, baseline = (
        tifffile.imread(tmp_path / f"patient_004_node_0_{suffix}.tif") for suffix in ("heatmap", "prob")
    )
    assert heatmap[int(lesion["y"]) // 16, int(lesion["x"]) // 16] > 0.9
    assert not np.array_equal(heatmap, baseline)
    assert (tmp_path / "patient_004_node_1_lesions.csv").read_text().startswith("lesion,probability,x,y")


def test_evaluation_scores_slides_with_and_without_crf(run_directory, data_directory, tmp_path):
    scores = evaluate_bundle(run_directory, data_directory / "cases.csv", tmp_path)["scores"]
    assert [scores[name] for name in ("froc", "slide_auc", "kappa", "froc_with_crf", "froc_without_crf")] == [1] * 5
    assert 0.8 < scores["dice_with_crf"] != scores["dice_without_crf"] > 0.8


def test_run_stores_crf_search_result_but_not_dataset_mpp(run_directory):
    config = json.loads((run_directory / "configs/inference.json").read_text())
    assert config["mpp"] is None
    assert config["use_crf"] == ("format_version" in config["crf"])


def test_interrupted_batch_resumes_at_next_slide(run_directory, data_directory, tmp_path, monkeypatch):
    slides, processed, original = sorted(data_directory.glob("patient_003*.tif")), [], SlideHeatmapInferer.__call__

    def interrupt_second_call(self, path, *arguments):
        processed.append(path)
        if len(processed) == 2:
            raise KeyboardInterrupt
        return original(self, path, *arguments)

    monkeypatch.setattr(SlideHeatmapInferer, "__call__", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        infer_bundle(run_directory, slides, tmp_path)
    assert [(row["stage"], row["missing_slides"]) for row in read_rows(tmp_path / "patients.csv")] == [("", "1")]
    with pytest.raises(InputError, match="exists already"):
        infer_bundle(run_directory, slides[1:], tmp_path)
    with pytest.raises(InputError, match="different slide with the same name"):
        infer_bundle(run_directory, [shutil.copy(slides[1], tmp_path / slides[0].name)], tmp_path, {"resume": True})
    infer_bundle(run_directory, slides, tmp_path, {"resume": True})
    assert processed == [*slides, slides[1]]
    assert [(row["stage"], row["slides"]) for row in read_rows(tmp_path / "patients.csv")] == [("pN1mi", "2")]


def test_corrupt_slide_leaves_only_its_patient_unstaged(run_directory, data_directory, patch_directory, tmp_path):
    (directory := tmp_path / "in").mkdir()
    for name, source in {"a_node_0.tif": "patient_000_node_1.tif", "b_node_0.tif": "patient_000_node_0.tif"}.items():
        shutil.copy(data_directory / source, directory / name)
    (directory / "a_node_1.svs").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"a_node_1\.svs"):
        infer_bundle(
            run_directory,
            [directory, patch_directory / "tumor/tumor0.png"],
            tmp_path / "out",
            {"ensemble": [run_directory]},
        )
    assert [row["stage"] for row in read_rows(tmp_path / "out/patients.csv")] == ["", "pN1mi"]
    assert len(read_rows(tmp_path / "out/predictions.csv")) == 1


def test_patches_are_predicted_resumed_and_scored(run_directory, patch_directory, tmp_path):
    infer_bundle(run_directory, [patch_directory / "tumor"], tmp_path)
    infer_bundle(run_directory, [patch_directory], tmp_path, {"resume": True})
    rows = read_rows(tmp_path / "predictions.csv")
    assert list(rows[0]) == ["image", "prediction", "probability_normal", "probability_tumor"]
    assert [row["prediction"] for row in rows] == ["tumor"] * 10 + ["normal"] * 10
    assert evaluate_bundle(run_directory, patch_directory, tmp_path / "scores")["scores"]["auc"] == 1


def test_compression_study_runs_from_config(run_directory, patch_directory, tmp_path):
    settings = {**SMALL_SETTINGS, "epochs": 1, "steps_per_epoch": 2, "learning_rate": 1e-5, "init": str(run_directory)}
    config = str(find_bundle(BUNDLE) / "configs/jpeg2000_study.json")
    options = {"ratios": [164], "shared_ratio": 164, "preset": "compact", "settings": settings, "logging_file": False}
    monai.bundle.run(config_file=config, dataset_dir=str(patch_directory), output_dir=str(tmp_path), **options)
    results = json.loads((tmp_path / "metrics.json").read_text())
    plan = [(row["scenario"], row["trained_at"], row["ratio"]) for row in results["ratios"]]
    assert plan == [(1, 1, 1), (1, 1, 164), (2, 1, 1), (2, 164, 164), (3, 164, 1), (3, 164, 164)]
    baseline, compressed = results["ratios"][:2]
    assert baseline["f1"] == 1 > compressed["f1"]
    assert results["scores"]["highest_safe_ratio_1"] == 1
    assert json.loads((tmp_path / "ratio_164/configs/train.json").read_text())["jpeg2000_ratio"] == 164


def test_shipped_weights_exceed_patchcamelyon_baseline_auc(real_data, tmp_path):
    shutil.unpack_archive(real_data / "pathology/pcam/valid.tar", tmp_path, filter="data")
    results = evaluate_bundle(BUNDLE, tmp_path / "valid", tmp_path / "scores", {"orientations": False})
    assert results["scores"]["auc"] > 0.926


def test_run_with_three_classes_and_normalizer_predicts_patches_and_slides(tmp_path):
    tiles = {"normal": slide_phantom((300, 300)), "tumor": slide_phantom((300, 300), [(150, 150, 300, 300)])}
    tiles["stripes"] = np.where(np.arange(300) % 16 < 8, tiles["normal"] // 2, tiles["normal"])
    for name, pixels in tiles.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(10):
            patch = np.moveaxis(pixels[:, 30 + 15 * index :, 30 + 47 * index % 140 :][:, :96, :96], 0, -1)
            Image.fromarray(patch).save(tmp_path / "data" / name / f"{name}{index}.png")
    settings = {**SMALL_SETTINGS, "epochs": 1, "steps_per_epoch": 50, "normalizer": "macenko"}
    scores = train_bundle(BUNDLE, tmp_path / "data", run := tmp_path / "run", "compact", settings)["scores"]
    assert scores["balanced_accuracy"] == 1
    assert json.loads((run / "configs/inference.json").read_text())["normalizer_reference"]["method"] == "macenko"
    slide = write_slide(tmp_path / "a.tif", np.concatenate(list(tiles.values()), 2))
    is_dark = (np.indices((300, 300)) // 5).sum(0) % 2 == 1
    checkerboard = np.where(is_dark, *np.uint8([[60, 10, 110], [230, 170, 220]])[..., None, None])
    inputs = [slide, write_slide(tmp_path / "b.tif", checkerboard), tmp_path / "data/stripes/stripes0.png"]
    infer_bundle(run, inputs, output := tmp_path / "out")
    assert read_rows(output / "predictions.csv")[0]["prediction"] == "stripes"
    assert tifffile.imread(output / "a_classes.tif")[:, 9, [9, 28, 47]].argmax(0).tolist() == [0, 2, 1]
    assert [row["reason"][:19] for row in read_rows(output / "slides.csv")] == ["", "out of distribution"]
    assert read_outlines(output / "a_lesions.xml").centroid.x == pytest.approx(450, abs=40)


def test_run_stores_its_fitted_temperature_in_the_inference_config(run_directory):
    stored, shipped = (
        json.loads((root / "configs/inference.json").read_text())["temperature"]
        for root in (run_directory, find_bundle(BUNDLE))
    )
    assert stored not in (1, shipped)
    assert 0.25 <= stored <= 4
