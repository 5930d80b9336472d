import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_ext.metrics import (
    LesionScoring,
    SaliencyScoring,
    VolumeScoring,
    bootstrap_intervals,
    to_table,
)


def test_missed_lesion_is_included_in_means_and_empty_cases_are_separate():
    lesion, empty = torch.zeros(2, 1, 30, 40)
    lesion[:, 5:15, 5:15] = 1
    scoring = LesionScoring(["background", "lesion"])
    pairs = [(lesion, lesion), (empty, lesion), (lesion, empty), (empty, empty), (empty, empty), (empty, empty)]
    assert scoring.summary(to_table([scoring.case({"pred": pred, "label": label}) for pred, label in pairs])) == {
        "dice": 0.5,
        "false_alarm_rate": 0.25,
        "iou": 0.5,
        "hd95": 25,  # half of the diagonal
        "surface_dice": 0.5,
        "lesion_sensitivity": 0.5,
        "false_lesions_per_case": 1 / 6,
    }


def test_absent_class_scores_nan_and_missed_class_zero():
    label = torch.tensor([[[1, 1, 2, 0]]])
    row = LesionScoring("bxyz").case({"pred": label % 2, "label": label})
    assert [row[name] for name in ("dice", "dice_of_x", "dice_of_y")] == [0.5, 1, 0]
    assert np.isnan(row["dice_of_z"])


def test_bootstrap_resamples_patients_not_slices():
    values = np.random.default_rng(0).normal(size=100)
    table = {"patient": np.repeat(np.arange(100), 20), "x": np.repeat(values, 20)}
    low, high = bootstrap_intervals(lambda table: {"mean": table["x"].mean()}, table)["mean"]
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.15)


@pytest.mark.parametrize(("patient_count", "expected"), [(5, set()), (6, {"mean"}), (40, {"mean"})])
def test_no_interval_from_few_patients_or_without_variation(patient_count, expected):
    def summarize(table):
        rare_values = table["x"][table["patient"] < 2]
        return {"mean": table["x"].mean(), "rare": rare_values.mean() if rare_values.size else np.nan, "perfect": 1.0}

    table = {"patient": np.repeat(np.arange(patient_count), 9), "x": np.arange(9.0 * patient_count)}
    assert bootstrap_intervals(summarize, table).keys() == expected


def test_volume_scores_are_per_class_in_mm_and_nan_for_absent_class():
    label_indices = torch.zeros(1, 30, 8, 8, dtype=torch.uint8)
    label_indices[0, :10] = 1
    label_indices[0, 14:16] = label_indices[0, 20:22] = 2
    pred = label_indices.clone()
    pred[0, 8:10] = pred[0, 20:22] = 0
    pred[0, 26:28] = 2
    label = MetaTensor(label_indices, torch.diag(torch.tensor([3.0, 1, 1, 1])), {"mm_per_unit": 1.0})
    scoring = VolumeScoring(["background", "organ", "node", "cyst"])
    table = to_table([scoring.case({"label": label, "pred": label_indices, "final": pred, "plain": label_indices})])
    organ, node, cyst = scoring.tables(table)["Classes"]
    assert (organ["dice"], organ["hd95"], organ["lesion_sensitivity"]) == pytest.approx((16 / 18, 6, 1))
    assert (node["dice"], node["lesion_sensitivity"], node["false_lesions_per_case"]) == (0.5, 0.5, 1)
    assert cyst["cases"] == 0
    assert np.isnan([cyst["dice"], cyst["hd95"], cyst["lesion_sensitivity"]]).all()
    scores = scoring.summary(table)
    assert (scores["dice"], scores["dice_plain"]) == pytest.approx(((16 / 18 + 0.5) / 2, 1))
    assert scores["lesion_sensitivity"] == pytest.approx(2 / 3)


def test_regions_are_scored_as_unions_and_ignored_voxels_do_not_count():
    label, pred = torch.tensor([[[1, 1, 2, 2, 0, -1, -1]]]), torch.tensor([[[2, 1, 2, 0, 0, 2, 1]]])
    regions = [{"name": "whole", "classes": [1, 2]}, {"name": "core", "classes": [2]}]
    row = LesionScoring("bxy", regions=regions).case({"pred": pred, "label": label})
    assert [row["dice_of_whole"], row["dice_of_core"], row["dice"]] == pytest.approx([6 / 7, 1 / 2, 19 / 28])
    assert np.isnan(LesionScoring("bxy").case({"pred": pred, "label": -torch.ones_like(label)})["false_alarm_rate"])
    probabilities = torch.stack([pred[0] == 0, pred[0] > 0]).float()
    assert SaliencyScoring().case({"pred": probabilities, "label": label})["f1"] == pytest.approx(6 / 7)


@pytest.mark.parametrize("scoring_class", [LesionScoring, VolumeScoring])
def test_note_names_the_labeled_class_that_is_never_predicted(scoring_class):
    label, scoring = torch.tensor([[[1, 1, 2, 0]]]), scoring_class("bxyz")
    (note,) = scoring.list_notes(to_table([scoring.case({"pred": label % 2, "label": label})]))
    assert "'y' is never predicted" in note
