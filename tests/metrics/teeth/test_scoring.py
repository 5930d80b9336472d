import numpy as np
import pytest

from monai_ext.data import FoundTeeth, JawLabels, Mesh
from monai_ext.metrics import TeethScoring, to_table
from monai_ext.metrics.teeth.boundary import compute_boundary_iou
from monai_ext.metrics.teeth.challenge import compute_challenge_scores
from monai_ext.phantoms import arch_phantom

MESH, LABELS = arch_phantom("lower", spacing=1.2)


def compute_summary(labels):
    scoring, prediction = TeethScoring(), FoundTeeth(labels, "lower", dict.fromkeys(range(49), 1.0))
    return scoring.summary(
        to_table([scoring.case({"mesh": MESH, "label": JawLabels(LABELS, "lower"), "pred": prediction})])
    )


def test_perfect_prediction_scores_one_and_empty_prediction_zero():
    assert compute_summary(LABELS) == pytest.approx(
        dict.fromkeys(TeethScoring.descriptions, 1.0) | {"missed_teeth": 0, "false_teeth": 0, "width_error_mm": 0}
    )
    empty_scores = compute_summary(0 * LABELS)
    assert empty_scores["tooth_iou"] == empty_scores["identification"] == empty_scores["box_ap_25"] == 0


def test_missed_tooth_lowers_each_score():
    scores = compute_summary(np.where(LABELS == 34, 0, LABELS))
    for name in ("tooth_iou", "identification", "segmentation", "numbered_iou", "box_ap_50"):
        assert scores[name] == pytest.approx(13 / 14), name
    assert scores["localisation"] == pytest.approx(np.exp(-5 / 14))


def test_wrong_numbers_lower_identification_but_not_tooth_iou():
    scores = compute_summary(np.where(LABELS > 45, LABELS + 1, LABELS))
    assert (scores["tooth_iou"], scores["localisation"]) == (1, 1)
    assert scores["identification"] == scores["numbered_iou"] == pytest.approx(12 / 14)


def test_boundary_iou_of_shifted_strip_is_counted_by_hand():
    # On a grid of 0.2 mm, a tooth's band is 3 columns at each border, and a shift by one column keeps 2 of 4.
    columns, rows = np.mgrid[:40, :5].reshape(2, -1)
    corners = np.flatnonzero((columns < 39) & (rows < 4))
    faces = np.r_[corners[:, None] + [0, 5, 6], corners[:, None] + [0, 6, 1]]
    mesh = Mesh(np.c_[columns, rows, 0 * rows] * 0.02, faces)
    target, labels = (np.where((columns >= start) & (columns < start + 15), 11, 0) for start in (10, 11))
    assert compute_boundary_iou(mesh, target, labels + (labels > 0), scale=10) == 0.5


def test_challenge_scores_follow_its_script():
    cube = np.mgrid[-1:2:2, -1:2:2, -1:2:2].reshape(3, -1).T  # its size is sqrt(8) on each axis
    points, target = np.concatenate([cube + [10 * index, 0, 0] for index in range(3)]), np.repeat([11, 12, 0], 8)  # noqa: RUF005
    labels = np.r_[[0] * 4, [11] * 4, [13] * 8, [0] * 8]
    expected = {"challenge_tla": np.exp(-1 / 8**0.5 / 2), "challenge_tsa": 20 / 24, "challenge_tir": 0.5}
    assert compute_challenge_scores(points, target, labels) == pytest.approx(expected)
    scores = compute_challenge_scores(points, target, np.where(target == 11, 11, 0))
    assert (scores["challenge_tla"], scores["challenge_tir"]) == (pytest.approx(np.exp(-5 * 24**0.5 / 2)), 1)
