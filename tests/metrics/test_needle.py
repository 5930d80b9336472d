import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from sklearn.metrics import precision_recall_fscore_support

from monai_ext.metrics import NeedleScoring, needle_errors, to_table, voxel_scores
from monai_ext.metrics.needle import OVERLAP_SCORES
from monai_ext.ops import Needle


def test_voxel_scores_match_scikit_learn():
    pred, target = np.random.default_rng(0).random((2, 500)) < [[0.2], [0.3]]
    precision, recall, f1, _ = precision_recall_fscore_support(target, pred, average=None)
    expected = {"f1": f1[1], "precision": precision[1], "recall": recall[1], "specificity": recall[0]}
    assert voxel_scores(pred, target) == pytest.approx(expected)


def test_needle_errors_match_known_geometry():
    target, normal = Needle(np.zeros(3), np.array([20.0, 0, 0]), 1.0), np.array([0.0, 0, 1])
    errors = needle_errors(Needle(np.array([0, 0, 0.3]), np.array([20, 0.4, 0.3]), 1.0), target, normal)
    angle = np.degrees(np.arctan(0.02))
    assert errors == pytest.approx(
        {"located": 1, "reversed": 0, "tip_to_plane_mm": 0.3, "tip_mm": 0.5, "angle_degrees": angle}
    )
    reversed_errors = needle_errors(target.reversed(), target, normal)
    assert (reversed_errors["located"], reversed_errors["reversed"]) == (0, 1)
    for shift in ([0, 3, 0], [30, 0, 0]):
        assert not needle_errors(Needle(target.entry + shift, target.tip + shift, 1.0), target, normal)["located"]


def test_medians_include_missed_needles_and_exclude_short_needles():
    def create_row(length, located, error):
        scores = dict.fromkeys((*OVERLAP_SCORES, "specificity", "reversed", "extra_needles"), 1.0)
        errors = dict.fromkeys(("tip_to_plane_mm", "tip_mm", "angle_degrees"), error)
        return scores | errors | {"length_mm": length, "located": located, "reported": float(error is not None)}

    rows = [
        create_row(20, 1, 0.1),
        create_row(20, 1, 0.4),
        create_row(30, 0, None),
        create_row(6, 1, 0.0),
        create_row(None, None, None),
        create_row(None, None, 1),
    ]
    scores = NeedleScoring().summary(to_table(rows))
    assert (scores["found"], scores["tip_mm"], scores["false_alarms"]) == pytest.approx((2 / 3, 0.4, 0.5))


def test_detections_are_matched_one_to_one_and_scored_per_needle():
    first, second, third, spurious = (
        Needle(np.array([0.0, y, 2]), np.array([12.0, y, 2]), 1.0) for y in (2, 3.5, 9, 14)
    )
    image = MetaTensor(torch.ones(1, 4, 4, 4), torch.diag(torch.tensor([0.5, 0.5, 0.5, 1])))
    item = dict.fromkeys(("image", "label", "pred", "probabilities"), image) | {"confidences": [1.0]}
    item |= dict.fromkeys(("all_needles", "all_measured"), ([spurious, third, second],))
    rows = [NeedleScoring().case(item | {"targets": targets}) for targets in ([first, second, third], [third], [])]
    assert [rows[0][name] for name in ("located", "located_2", "located_3")] == [0, 1, 1]
    scores = NeedleScoring().summary(to_table(rows))
    assert (scores["found"], scores["extra_needles"], scores["false_alarms"]) == (3 / 4, 1.5, 1)
