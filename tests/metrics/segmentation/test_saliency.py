import numpy as np
import pytest
import torch
from sklearn import metrics

from monai_ext.metrics import SaliencyScoring, f_measure, roc_curve, to_table


@pytest.fixture
def noisy_case():
    random = np.random.default_rng(0)
    label = random.random((60, 80)) < 0.3
    return (0.3 * label + random.uniform(0, 0.7, label.shape)).astype(np.float32), label


def make_item(probability, label, key="pred"):
    return {key: torch.tensor(np.stack([1 - probability, probability])), "label": torch.tensor(label[None])}


def test_scores_match_scikit_learn(noisy_case):
    probability, label = (values.ravel() for values in noisy_case)
    row = SaliencyScoring().case(make_item(*noisy_case))
    assert row["f1"] == pytest.approx(metrics.f1_score(label, probability > 0.5))
    assert row["f_0.3"] == pytest.approx(metrics.fbeta_score(label, probability > 0.5, beta=0.3**0.5))
    assert row["mae"] == pytest.approx(metrics.mean_absolute_error(label, probability))
    assert row["auc"] == pytest.approx(metrics.roc_auc_score(label, probability), abs=1e-4)
    assert row["tpr_at_0.1"] == pytest.approx(np.interp(0.1, *metrics.roc_curve(label, probability)[:2]), abs=0.003)


def test_constant_probability_gives_diagonal_roc_curve(noisy_case):
    false_positive_rate, true_positive_rate = roc_curve(np.full_like(noisy_case[0], 0.4), noisy_case[1])
    assert np.trapezoid(true_positive_rate, false_positive_rate) == 0.5


def test_missed_object_scores_zero_and_empty_label_has_no_auc(noisy_case):
    empty_mask = np.zeros_like(noisy_case[1])
    assert (
        f_measure(empty_mask, noisy_case[1]),
        f_measure(noisy_case[1], empty_mask),
        f_measure(empty_mask, empty_mask),
    ) == (0, 0, 1)
    rows = [SaliencyScoring().case(make_item(0 * noisy_case[0], label)) for label in (noisy_case[1], empty_mask)]
    summary = SaliencyScoring().summary(to_table(rows))
    assert (summary["f1"], summary["auc"]) == (0.5, 0.5)


@pytest.mark.parametrize("use_contour", [False, True])
def test_use_contour_selects_primary_score(noisy_case, use_contour):
    row = SaliencyScoring(use_contour).case(
        make_item(noisy_case[1].astype(np.float32), noisy_case[1]) | make_item(*noisy_case, "plain")
    )
    assert row["f1_with_contour"] == 1 > row["f1_without_contour"]
    assert row["f1"] == row["f1_with_contour" if use_contour else "f1_without_contour"]
