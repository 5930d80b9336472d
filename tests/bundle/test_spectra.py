import csv
import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from monai_ext.bundle import cross_validate, evaluate_bundle, infer_bundle, load_weights, open_workflow, train_bundle
from monai_ext.data import ImzML, InputError, MassAxis, find_input_error, write_csv, write_imzml
from monai_ext.handlers import EpochSeeder, PredictionTable
from monai_ext.phantoms import maldi_phantom, planted_markers, write_maldi_phantoms
from monai_ext.transforms import ApplyPixelCRF, LoadSpectrad
from tests.output_files import list_outputs

BUNDLE, BINS = "msi_tumor_classification", 12_000


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_maldi_phantoms(tmp_path_factory.mktemp("maldi"), patients=30, size=(6, 6), bins=BINS)


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    directory = tmp_path_factory.mktemp("maldi_run") / "run"
    train_bundle(BUNDLE, data, directory, settings={"epochs": 1, "steps_per_epoch": 200, "fancy_pca": 0.2})
    return directory


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def get_tumor_probabilities(rows, name):
    return np.array([float(row["probability_tumor"] or "nan") for row in rows if row["image"].endswith(name)])


def test_run_classifies_held_out_patients_and_finds_markers(run, data, tmp_path):
    results = evaluate_bundle(run, data, tmp_path, {"use_crf": True})
    assert results["scores"]["balanced_accuracy"] > 0.75
    for row in results["markers"][:3]:
        mz, fold = min(planted_markers().items(), key=lambda marker: abs(marker[0] - row["mz"]))
        assert (row["mz"], row["higher_in"]) == (pytest.approx(mz, abs=0.3), "tumor" if fold > 1 else "stroma")
    assert "Ion image of each marker" in (tmp_path / "report.html").read_text()
    assert "t-SNE" in (tmp_path / "report.html").read_text()
    assert "_log_odds" not in (tmp_path / "metrics.csv").read_text()


def test_predictions_are_independent_of_file_encoding(run, tmp_path):
    section, inputs = maldi_phantom((5, 7), seed=99, bins=BINS), tmp_path / "in"
    mz, coordinates, values = section.mz, section.coordinates, section.intensities.copy()
    values[3] = 0
    finer = MassAxis(650, 3300, 3 * BINS, 0.5)
    write_imzml(inputs / "reference.imzML", [(mz, spectrum) for spectrum in values], coordinates, pixel_size=50)
    write_imzml(
        inputs / "finer.imzML", [(finer.centres, spectrum) for spectrum in finer.resample(mz, values)], coordinates
    )
    stacked = np.column_stack([coordinates, np.arange(len(coordinates)) % 2 + 1])
    write_imzml(
        inputs / "compressed.imzML",
        [(mz[spectrum > 0], spectrum[spectrum > 0]) for spectrum in values],
        stacked,
        False,
        compress=True,
    )
    write_imzml(inputs / "short.imzML", [(mz[:9000], spectrum[:9000]) for spectrum in values], coordinates)
    np.savetxt(inputs / "one.csv.gz", np.column_stack([mz, values[0]]), delimiter=",")
    with pytest.raises(Exception) as raised:
        infer_bundle(run, [inputs], tmp_path / "out")
    assert "short.imzML: its m/z range" in str(find_input_error(raised.value))

    rows = read_rows(tmp_path / "out/predictions.csv")
    assert ",".join(rows[0]) == "image,x,y,z,prediction,probability_stroma,probability_tumor,reason,shift_ppm"
    reference = get_tumor_probabilities(rows, "reference.imzML")
    assert np.isnan(reference).nonzero()[0].tolist() == [3]
    np.testing.assert_allclose(get_tumor_probabilities(rows, "compressed.imzML"), reference, atol=0.01)
    np.testing.assert_allclose(get_tumor_probabilities(rows, "finer.imzML"), reference, atol=0.08)
    np.testing.assert_allclose(get_tumor_probabilities(rows, "one.csv.gz"), reference[:1], atol=1e-5)
    expected = np.full(coordinates.max(0)[::-1], np.nan)
    expected[coordinates[:, 1] - 1, coordinates[:, 0] - 1] = reference
    np.testing.assert_allclose(tifffile.imread(tmp_path / "out/reference_prob.tif")[1], expected, atol=1e-6)
    classes = np.asarray(Image.open(tmp_path / "out/reference_pred.png"))
    np.testing.assert_array_equal(classes, np.where(np.isnan(expected), 255, expected > 0.5))
    assert tifffile.imread(tmp_path / "out/compressed_pred.tif").shape == (2, *expected.shape)

    workflow = open_workflow(run, "inference")
    workflow.initialize()
    load_weights(workflow.network_def, run)
    item = workflow.preprocessing({"image": inputs / "reference.imzML"})
    item["pred"] = workflow.inferer(item["image"][None], workflow.network_def)[0]
    np.testing.assert_allclose(workflow.postprocessing(item)["pred"][:, 1], reference, atol=1e-6)


def test_drift_is_corrected_and_foreign_spectra_get_no_class(run, tmp_path):
    section, rng = maldi_phantom((5, 7), seed=99, bins=BINS), np.random.default_rng(0)
    mz, values, shifts = section.mz, section.intensities, np.linspace(-500, 500, len(section.intensities))
    inputs = {
        "plain": values,
        "drifted": [np.interp(mz, mz * (1 + 1e-6 * shift), row) for shift, row in zip(shifts, values, strict=True)],
        "noise": rng.poisson(20, values.shape),
        "foreign": maldi_phantom((5, 7), seed=99, bins=BINS, disease=1).intensities,
    }
    for name, spectra in inputs.items():
        write_imzml(
            tmp_path / f"in/{name}.imzML", [(mz, row) for row in spectra], np.argwhere(np.ones((len(spectra), 1))) + 1
        )
    infer_bundle(run, [tmp_path / "in"], tmp_path / "out")
    table = pd.read_csv(tmp_path / "out/predictions.csv")
    plain, drifted, *rejected = (table[table.image.str.endswith(f"{name}.imzML")].reset_index() for name in inputs)
    np.testing.assert_allclose(drifted.shift_ppm - plain.shift_ppm, shifts, atol=15)
    np.testing.assert_allclose(drifted.probability_tumor, plain.probability_tumor, atol=0.08, equal_nan=False)
    for rows in rejected:
        assert rows.prediction.isna().all()
        assert rows.reason.str.startswith("unlike the training spectra").all()
    assert (np.asarray(Image.open(tmp_path / "out/noise_pred.png")) == 255).all()


def test_interrupted_inference_resumes_without_overwriting(run, data, tmp_path, monkeypatch):
    files = [data.parent / f"section0{index}.imzML" for index in range(3)]
    infer_bundle(run, files[:1], tmp_path)
    with monkeypatch.context() as interrupted:
        interrupted.setattr(PredictionTable, "finish", lambda self: None)
        infer_bundle(run, files[:2], tmp_path, {"resume": True})
    infer_bundle(run, files[:2], tmp_path, {"resume": True})
    assert len({row["image"] for row in read_rows(tmp_path / "predictions.csv")}) == 2
    with pytest.raises(InputError, match="came from another model"):
        infer_bundle(run, files, tmp_path, {"resume": True, "ensemble": [run]})
    infer_bundle(run, files, tmp_path, {"resume": True})
    images = [row["image"] for row in read_rows(tmp_path / "predictions.csv")]
    assert images == [str(file) for file in (files[0], files[1], files[2]) for _ in range(len(ImzML(file)))]
    assert len(list_outputs(tmp_path)) == 7
    with pytest.raises(Exception) as raised:
        infer_bundle(run, files, tmp_path)
    assert isinstance(find_input_error(raised.value), InputError)


@pytest.fixture
def microarray(tmp_path):
    """One file with six patients."""
    sections = [maldi_phantom((4, 4), seed, bins=600) for seed in range(6)]
    coordinates = np.concatenate(
        [section.coordinates + np.array([5 * index, 0]) for index, section in enumerate(sections)]
    )
    spectra = [(section.mz, spectrum) for section in sections for spectrum in section.intensities]
    write_imzml(tmp_path / "array.imzML", spectra, coordinates)
    cores = [
        (f"core{index}", "$tumor" if is_tumor else "stroma")
        for index, section in enumerate(sections)
        for is_tumor in section.is_tumor
    ]
    rows = [
        {"x": x, "y": y, "patient": core, "label": label}
        for (x, y), (core, label) in zip(coordinates, cores, strict=True)
    ]
    write_csv(tmp_path / "array.csv", rows)
    return tmp_path / "array.imzML"


def test_cross_validation_splits_one_file_by_patient(microarray, tmp_path):
    results = cross_validate(BUNDLE, microarray, tmp_path / "cv", 2, preset="pca_lda", settings={"minutes": 5})
    assert sorted(row["patient"] for row in results["cases"]) == [f"core{index}" for index in range(6)]
    assert [row["score"] for row in results["spread"][:3]] == ["balanced_accuracy", "f1", "auc"]
    assert results["spread"][0]["median"] == pytest.approx(
        np.median([row["balanced_accuracy"] for row in results["folds"]])
    )
    assert "runs" in results["markers"][0]
    first = tmp_path / "cv/fold_1"
    assert json.loads((first / "training.json").read_text())["steps"] == 1
    assert "optimistically biased" not in (first / "docs/README.md").read_text()
    held_out = {row["patient"] for row in evaluate_bundle(first, microarray, tmp_path / "scores")["cases"]}
    assert held_out == {row["patient"] for row in results["cases"] if row["fold"] == 1}


def test_crf_on_patient_neighborhood_matches_full_section(tmp_path):
    coordinates, axis = np.argwhere(np.ones((60, 12, 2))) + 1, MassAxis(100, 103, 4)
    write_imzml(tmp_path / "a.imzML", [(axis.centres, np.ones(4))] * len(coordinates), coordinates)
    pixels = np.flatnonzero((coordinates[:, 0] <= 10) & (coordinates[:, 2] == 1))
    case = {"image": tmp_path / "a.imzML", "pixels": pixels, "pixel_labels": np.full(len(pixels), "a")}
    margin = open_workflow(BUNDLE, "evaluate", {"use_crf": True}).parser.get_parsed_content("load_labelled").margin
    item = LoadSpectrad("image", axis, labels=["a"], margin=margin)(case)
    loaded, probabilities = item["image"].indices, np.random.default_rng(0).dirichlet([1, 1], len(coordinates))
    assert len(loaded) == 2 * len(pixels)
    smoothed = ApplyPixelCRF()(probabilities[loaded], item["coordinates"])[item["label"] == 0]
    np.testing.assert_allclose(smoothed, ApplyPixelCRF()(probabilities, coordinates)[pixels], atol=1e-3)


def test_map_of_region_far_from_origin_is_cropped(run, tmp_path):
    section = maldi_phantom((4, 5), bins=BINS)
    coordinates = section.coordinates - section.coordinates.min(0) + [40_000, 30_000]
    write_imzml(tmp_path / "far.imzML", [(section.mz, spectrum) for spectrum in section.intensities], coordinates)
    infer_bundle(run, [tmp_path / "far.imzML"], tmp_path / "out")
    with tifffile.TiffFile(tmp_path / "out/far_prob.tif") as file:
        assert file.shaped_metadata[0]["origin"] == [40_000, 30_000, 1]
        assert file.asarray().shape == (2, *(np.ptp(coordinates, axis=0)[::-1] + 1))


@pytest.fixture(scope="module")
def separable_dataset(tmp_path_factory):
    """Three classes with distinct peaks, and four patients per class."""
    directory, rng, mz = tmp_path_factory.mktemp("separable"), np.random.default_rng(0), np.arange(100.0, 1300)
    for index in range(12):
        spectra = rng.exponential(1, (8, len(mz))) + 9 * np.exp(-((((mz + index % 3 * 30) % 90 - 45) / 3) ** 2))
        coordinates = np.argwhere(np.ones((2, 4))) + 1
        write_imzml(
            directory / "abc"[index % 3] / f"p{index}.imzML", [(mz, spectrum) for spectrum in spectra], coordinates
        )
    return directory


def test_epoch_seed_determines_jitter(separable_dataset, tmp_path):
    workflow = open_workflow(BUNDLE, "train", {"dataset_dir": separable_dataset, "output_dir": tmp_path})
    workflow.initialize()
    engine, draws = workflow.trainer, []
    for seed in (1, 1, 2):
        EpochSeeder(seed)(engine)
        draws.append(engine.data_loader.dataset.batch([0, 1])["image"])
    assert draws[0].equal(draws[1])
    assert not draws[0].equal(draws[2])
