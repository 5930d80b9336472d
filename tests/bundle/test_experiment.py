import json
from unittest import mock

import numpy as np
import pytest

from monai_ext.apps import list_experiments
from monai_ext.bundle import Experiment, Variant, open_workflow, run_experiment
from monai_ext.bundle.experiment_report import write_experiment_results
from monai_ext.bundle.location import read_config, read_json
from monai_ext.bundle.running import list_preset_files
from monai_ext.data import InputError, write_csv, write_imzml
from monai_ext.metrics.convergence import has_leveled_off
from monai_ext.visualize import Report

BUNDLE = "msi_tumor_classification"


def write_spectra(directory, splits, seed=0):
    """Write one file per split, of alternating classes that differ in the heights of their peaks."""
    rng, mz, rows = np.random.default_rng(seed), np.arange(100.0, 400), []
    for index, split in enumerate(splits):
        peaks = np.exp(-(((mz % 30 - 15) / 3) ** 2)) * np.where((mz > 250) == index % 2, 30, 10)
        rows.append({"image": directory / f"p{index}.imzML", "label": "ab"[index % 2], "split": split})
        write_imzml(
            rows[-1]["image"], [(mz, peaks + rng.random(len(mz))) for _ in range(2)], np.array([[1, 1], [1, 2]])
        )
    write_csv(directory / "cases.csv", rows)
    return directory / "cases.csv"


@pytest.mark.slow
def test_command_trains_variants_with_pretraining_and_scores_test_cases(command, tmp_path, monkeypatch):
    monkeypatch.setattr(Report, "write", mock.Mock())
    data = write_spectra(tmp_path / "data", ["train"] * 2 + ["val"] * 2 + ["test"] * 4)
    other_data = write_spectra(tmp_path / "other", ["train"] * 2 + ["val"] * 2, seed=1)
    variants = {"unused": {"preset": "bilstm"}, "short": {"settings": {"steps_per_epoch": 20}}}
    (tmp_path / "study.json").write_text(json.dumps({"bundle": BUNDLE, "variants": variants}))
    arguments = ["experiment", "study.json", data, "-o", "out", "--seeds", 1, "--variant", "short"]
    arguments += ["--pretrain", other_data, "--set", "epochs=1", "--set", "seed=4", "--set", "steps_per_epoch=1"]
    assert "short_pretrained: " in command(*arguments)

    results = read_json(tmp_path / "out/metrics.json")
    actual = [(row["variant"], row["seed"], row["steps"], row["balanced_accuracy"]) for row in results["runs"]]
    assert actual == [("short", 4, 20, 1), ("short_pretrained", 4, 20, 1)]
    assert results["notes"][0] == "4 cases of 4 patients."
    assert read_config(tmp_path / "out/short/seed_4", "train")["seed"] == 4
    assert len(read_json(tmp_path / "out/short_pretrained/seed_4/split.json")["pretrained"]) >= 2
    assert "--resume" in command(*arguments, code=1)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"variants": ["a"]}, [], "study.json: expected"),
        ({"variants": {"a": {"presets": "bilstm"}}}, [], "study.json: expected"),
        ({"variants": {"../a": {}}}, [], "directory name"),
        ({"variants": {"a": {}, "b": {"settings": {"epoch": 1}}}}, [], "did you mean 'epochs'"),
        ({"variants": {"a": {}}}, ["--variant", "b"], "no variant 'b'"),
        ({"variants": {"a": {}}}, ["--seeds", 0], "at least 1 seed"),
        ({"variants": {"a": {}}}, ["--pretrain", "missing"], "missing: no such file"),
        ({"variants": {"a": {}}}, ["--folds", 0], "folds must be"),
        ({"variants": {"a": {}}, "folds": "5"}, [], "folds must be"),
        ({"variants": {"a": {}}, "scores": "auc"}, [], "scores must be a list"),
        ({"variants": {"a": {"preset": 1}}}, [], "preset of the variant 'a'"),
        ({"variants": {"a": {}, "a_pretrained": {}}}, ["--pretrain", "."], "share the directory 'a_pretrained'"),
        ({"variants": {"a": {}, "b": {"settings": {"split_seed": 1}}}}, [], "same split_seed"),
    ],
)
def test_invalid_experiment_is_rejected_before_training(command, tmp_path, content, options, message):
    (tmp_path / "study.json").write_text(json.dumps({"bundle": BUNDLE, **content}))
    assert message in command("experiment", "study.json", ".", "-o", "out", *options, code=1)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def run_untrained(tmp_path, monkeypatch):
    """Return a function that runs an experiment in which each training only creates its checkpoint."""

    def train_variant(experiment, variant, data, run, settings, has_test_cases):
        run.mkdir(parents=True, exist_ok=True)
        (run / "checkpoint.pt").touch()
        notes = ["these scores are optimistically biased"] if variant.preset else []
        return {"scores": {"auc": 0.5}, "folds": [{"auc": 0.5}], "notes": notes}

    cost = {"parameters": 1, "steps": 1, "seconds": 1, "leveled_off": None}
    monkeypatch.setattr("monai_ext.bundle.experiment._train_variant", train_variant)
    monkeypatch.setattr("monai_ext.bundle.experiment._describe_training", lambda run: cost)
    monkeypatch.setattr(Report, "write", mock.Mock())
    return lambda variants, **settings: run_experiment(
        Experiment(BUNDLE, variants, scores=["auc", "acu"], folds=2), tmp_path, tmp_path / "out", 1, (), settings
    )


def test_resume_rejects_omitted_setting_and_changed_preset(run_untrained):
    variants = {"a": Variant("pca_lda")}
    run_untrained(variants, epochs=2)
    with pytest.raises(InputError, match="epochs was 2, and is now unset"):
        run_untrained(variants, resume=True)
    with pytest.raises(InputError, match='preset was "pca_lda", and is now "default"'):
        run_untrained({"a": Variant()}, epochs=2, resume=True)
    assert len(run_untrained(variants | {"b": Variant()}, epochs=2, resume=True, device="cpu")["runs"]) == 2


def test_notes_name_biased_variant_and_missing_score(run_untrained):
    notes = run_untrained({"a": Variant(), "b": Variant("pca_lda")})["notes"]
    assert notes[:2] == ["b: these scores are optimistically biased", "No run has these scores: acu."]


def test_pretraining_on_patient_of_experiment_is_rejected(tmp_path):
    data, other_data = write_spectra(tmp_path, ["train", "val", "test"]), tmp_path / "other.csv"
    write_csv(other_data, [{"image": "p2.imzML", "label": "a"}])
    with pytest.raises(InputError, match="has 1 of the experiment's patients, such as p2"):
        run_experiment(Experiment(BUNDLE, {"a": Variant()}), data, tmp_path / "out", pretraining=[other_data])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("experiment", list_experiments().values(), ids=list_experiments())
def test_variants_of_built_in_experiment_are_valid_and_distinct(experiment):
    configs = set()
    for variant in experiment.variants.values():
        bundle = experiment.get_bundle(variant)
        overlays = list_preset_files(bundle, variant.preset)
        parser = open_workflow(bundle, "train", variant.settings, overlays).parser
        configs.add(str(parser.get()))
        if "backbone#_target_" in variant.settings:  # the other arguments must suit the replaced class
            assert type(parser.get_parsed_content("backbone")).__name__ == "PointNet"
    assert len(configs) == len(experiment.variants)


def test_differences_are_paired_by_seed(tmp_path):
    cost = {"parameters": 10, "steps": 5, "seconds": 1.0}
    runs = [
        {"variant": variant, "seed": seed, "dice": dice, **cost, "leveled_off": leveled_off}
        for seed, scores in enumerate([(0.5, 0.6), (0.7, 0.8), (0.9, 1.0)])
        for variant, dice, leveled_off in zip("ab", scores, (None, seed > 0), strict=True)
    ]
    results = write_experiment_results(tmp_path, "Title", runs, ["dice"], [])
    expected = {"mean": 0.8, "sd": 0.2, "median": 0.8, "interquartile_range": 0.2, "difference": 0.1}
    assert results["statistics"][1] == pytest.approx({"score": "dice", "variant": "b", "difference_sd": 0} | expected)
    assert [row["leveled_off"] for row in results["variants"]] == [None, "2 of 3"]
    assert "2 of 3" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "scores", "expected"),
    [
        ("val_auc", [0.6, 0.8, 0.9, 0.905], True),
        ("val_auc", [0.6, 0.7, 0.8, 0.9], False),
        ("val_auc", [None, None, None, 0.9], None),
        ("val_nuclei_sd", [0.4, 0.3, 0.2, 0.1], None),
    ],
)
def test_leveling_off_depends_on_last_quarter(name, scores, expected):
    assert has_leveled_off([{"step": step, name: score} for step, score in enumerate(scores, 1)]) is expected
