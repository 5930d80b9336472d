import numpy as np
import pytest
import torch

from monai_ext.data import InputError
from monai_ext.ops.teeth.arch import FDI, get_template_centers
from monai_ext.ops.teeth.quadrants import (
    QuadrantConfidence,
    check_side,
    get_side,
    move_to_opposite_side,
    select_quadrant,
)


@pytest.mark.parametrize(("number", "expected"), [(16, "right"), (26, "left"), (36, "left"), (46, "right"), (11, None)])
def test_side_follows_the_fdi_quadrant(number, expected):
    upper, tooth_index = np.argwhere(number == FDI)[0]
    assert get_side(get_template_centers(torch.tensor([tooth_index]))[0, 0], upper) == expected


@pytest.mark.parametrize(
    ("evidence", "settings", "expected"),
    [
        ([[10, 100], [10, 20]], {}, (0, ())),
        ([[10, 99], [10, 100]], {}, (1, ("side",))),
        ([[99, 100], [10, 20]], {}, (0, ("jaw", "side"))),
        ([[10, 100], [99, 20]], {}, (0, ("jaw",))),
        ([[10, 100], [99, 20]], {"jaw": "lower"}, (1, ())),
        ([[10, 99], [10, 100]], {"side": "right"}, (0, ())),
    ],
)
def test_close_hypotheses_are_ambiguous_unless_a_setting_excludes_one(evidence, settings, expected):
    pose_index, confidence = select_quadrant(np.array(evidence), np.array([-20.0, 20]), **settings)
    assert (pose_index, confidence.ambiguous) == expected


def test_uncertain_jaw_makes_only_a_one_sided_scan_ambiguous_in_side():
    assert QuadrantConfidence().limit(0.6, False).ambiguous == ("jaw",)
    assert QuadrantConfidence().limit(0.6, True).ambiguous == ("jaw", "side")


def test_row_of_teeth_moves_onto_the_opposite_row():
    row, expected = (get_template_centers(torch.tensor(indices)) for indices in ([2, 3, 4], [15, 14, 13]))
    transform = move_to_opposite_side(row)
    torch.testing.assert_close(
        row @ transform[:3, :3].T + transform[:3, 3], expected, atol=1, rtol=0
    )  # the row is curved
    assert transform.det() == pytest.approx(1)


def test_side_is_validated():
    assert (check_side("Left"), check_side(None)) == ("left", None)
    with pytest.raises(InputError, match="side must be left, right or null, got 'buccal'"):
        check_side("buccal")


def test_jaw_that_excludes_the_best_hypothesis_is_contradicted():
    _, confidence = select_quadrant(np.array([[10, 100], [40, 20]]), np.array([-20.0, 20]), jaw="lower")
    assert (confidence.contradicts_settings, confidence.ambiguous) == (True, ("jaw", "side"))
    assert confidence.both < 0.1
