import numpy as np
import pytest

from monai_ext.data import SliceView


@pytest.mark.parametrize(
    ("size", "spacing", "expected_axis"),
    [((9, 9, 9), (0.8, 0.8, 0.6), 2), ((9, 9, 9), (4, 1, 1), 0), ((9, 1, 9), (1, 1, 1), 1)],
)
def test_slice_axis_is_thick_axis_or_axial(size, spacing, expected_axis):
    assert SliceView(size, np.diag([*spacing, 1])).order[0] - 1 == expected_axis


def test_spacing_is_resampled_only_beyond_tolerance():
    sizes = [SliceView((9, 9, 9), np.diag([mm, mm, 9, 1]), 1.0).working_size((100, 50), 1.0, 1.0) for mm in (1.2, 2)]
    assert sizes == [[100, 50], [200, 100]]
