import numpy as np
import pytest
import torch

from monai_ext.networks import ArchPriors
from monai_ext.ops.teeth.arch import compute_tooth_boxes, convert_to_tooth_indices
from monai_ext.phantoms import arch_phantom


def make_tooth_boxes(jaw, seed, missing=()):
    mesh, labels = arch_phantom(jaw, seed, 1.0, missing, posed=False)
    return [
        part.numpy()
        for part in compute_tooth_boxes(
            torch.tensor(mesh.vertices).float(), torch.tensor(convert_to_tooth_indices(labels))
        )
    ]


@pytest.fixture(scope="module")
def priors():
    priors, jaws = (
        ArchPriors(),
        [(upper, make_tooth_boxes(["lower", "upper"][upper], seed)) for seed in range(6) for upper in (0, 1)],
    )
    priors.fit(
        [{"facts": {"upper": upper, "slots": tooth_indices, "boxes": boxes}} for upper, (tooth_indices, boxes) in jaws]
    )
    return priors


@pytest.mark.parametrize(
    ("jaw", "missing"),
    [("upper", []), ("upper", [18, 16, 12, 23, 28]), ("lower", [38, 37, 41, 44, 45]), ("lower", range(31, 39))],
)
def test_priors_predict_jaw_and_numbers_with_missing_teeth(priors, jaw, missing):
    tooth_indices, boxes = make_tooth_boxes(jaw, 11, missing)
    order = np.random.default_rng(0).permutation(len(tooth_indices))
    upper, actual = priors.number(boxes[order], np.ones(len(tooth_indices)))
    assert (upper, actual.tolist()) == (jaw == "upper", tooth_indices[order].tolist())


def test_tooth_indices_are_unique_for_conflicting_scores(priors):
    tooth_indices, boxes = make_tooth_boxes("lower", 11)
    scores = np.zeros((17, 2, 16))
    scores[:, 1, 4] = 1
    upper, actual = priors.number(np.r_[boxes, boxes[3:4] + 0.1], np.r_[np.ones(16), 0.3], scores, "lower")
    assert (upper, actual.tolist()) == (0, [*tooth_indices, 0])


def test_number_probability_is_low_only_where_scores_are_ambiguous(priors):
    tooth_indices, boxes = make_tooth_boxes("lower", 11, [34])
    scores = np.zeros((len(boxes), 2, 16))
    scores[range(len(boxes)), 0, tooth_indices - 1] = 1
    boxes[3, :2] = boxes[[2, 4], :2].mean(0)  # the remaining premolar, midway between its neighbors
    scores[3, 0, 3:5] = 0.5
    numbering = priors.assign_numbers(boxes, np.ones(len(boxes)), scores)
    assert numbering.probabilities[3] < 0.85
    assert np.delete(numbering.probabilities, 3).min() > 0.9
    assert numbering.jaw_probability > 0.99
    assert priors.assign_numbers(boxes, np.ones(len(boxes)), scores + scores[:, ::-1]).jaw_probability == 0.5


def test_given_jaw_keeps_the_probability_that_the_boxes_support():
    priors = ArchPriors()
    priors.box_mean[0, :, 3:] *= 0.7
    boxes = priors.box_mean[1, 2:7].numpy()
    lower, upper = (priors.assign_numbers(boxes, np.ones(5), jaw=jaw) for jaw in ("lower", "upper"))
    assert (lower.upper, upper.upper) == (0, 1)
    assert lower.jaw_probability < 0.1 < 0.9 < upper.jaw_probability
