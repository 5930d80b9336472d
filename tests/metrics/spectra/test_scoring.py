import numpy as np
import pytest
import torch
from sklearn import metrics

from monai_ext.metrics import SpectraScoring, to_table


@pytest.mark.parametrize(("classes", "pixels", "tolerance"), [(2, 1, 1e-9), (3, 40, 1e-9), (2, 3000, 1e-3)])
def test_scores_match_scikit_learn(classes, pixels, tolerance):
    rng, cases = np.random.default_rng(0), 30 if pixels == 1 else 4
    labels = rng.integers(classes, size=(cases, pixels))
    probabilities = torch.tensor(rng.normal(size=(cases, pixels, classes)) + np.eye(classes)[labels]).softmax(-1)
    scoring = SpectraScoring(list("abc"[:classes]))
    rows = []
    for case_labels, predicted in zip(labels, probabilities, strict=True):  # with an unlabeled and an empty spectrum
        extra = torch.tensor([[1.0] + [0.0] * (classes - 1), [np.nan] * classes])
        rows.append(scoring.case({"label": [*case_labels, -1, 0], "pred": torch.cat([predicted, extra])}))
    labels, probabilities = labels.ravel(), probabilities.flatten(0, 1).numpy()
    predicted_classes = probabilities.argmax(1)
    expected = {
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted_classes),
        "f1": metrics.f1_score(labels, predicted_classes, average="macro"),
        "auc": metrics.roc_auc_score(np.eye(classes)[labels], probabilities),
        "accuracy": metrics.accuracy_score(labels, predicted_classes),
    }
    assert scoring.summary(to_table(rows)) == pytest.approx(expected | {"rejected_fraction": 0}, abs=tolerance)
    assert rows[0]["without_signal"] == 1


def test_only_accuracy_is_defined_for_one_class():
    scoring = SpectraScoring(["a", "b"])
    summary = scoring.summary(to_table([scoring.case({"label": [1], "pred": torch.tensor([[0.2, 0.8]])})]))
    np.testing.assert_array_equal(list(summary.values()), [np.nan, np.nan, np.nan, 1, 0])
