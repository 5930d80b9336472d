import json

import numpy as np
import pytest
from sklearn.metrics import jaccard_score, precision_score, recall_score

from monai_ext.metrics import box_average_precision, tooth_scores
from monai_ext.phantoms import arch_phantom

MESH, LABELS = arch_phantom("lower", spacing=1.2)


def test_per_class_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(len(LABELS)) < 0.2, rng.choice([0, 31, 38, 46], len(LABELS)), LABELS)
    scores, options = tooth_scores(MESH.vertices, LABELS, labels), {"average": "macro", "labels": np.unique(LABELS)}
    assert scores["miou"] == pytest.approx(jaccard_score(LABELS, labels, average="macro"))
    assert scores["precision"] == pytest.approx(precision_score(LABELS, labels, average="macro"))
    assert scores["recall"] == pytest.approx(recall_score(LABELS, labels, **options))


def test_ignored_vertices_are_excluded():
    assert tooth_scores(MESH.vertices, np.where(LABELS == 34, -1, LABELS), LABELS)["miou"] == 1


def test_average_precision_matches_worked_example():
    overlaps = np.array([[0.3, 0, 0], [0.9, 0, 0], [0.8, 0, 0], [0, 0.6, 0]])
    confidence = np.array(
        [0.1, 0.9, 0.8, 0.7]
    )  # by confidence: true positive, duplicate, true positive, false positive
    assert box_average_precision(overlaps, confidence, 0.5) == pytest.approx((1 + 2 / 3) / 3)


def test_gingiva_accuracy_matches_challenge_segmentation_score(real_data):
    stem = real_data / "dental/teeth3ds-json/013FHA7K_lower"
    target, prediction = (
        np.array(json.loads(stem.with_suffix(suffix).read_bytes())["labels"])
        for suffix in (".json", ".prediction.json")
    )
    assert tooth_scores(np.zeros((len(target), 3)), target, prediction)["gingiva_accuracy"] == pytest.approx(
        0.98301, abs=1e-5
    )
