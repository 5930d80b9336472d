import numpy as np
import pytest

from monai_ext.data import JawLabels
from monai_ext.data.views.teeth import compute_label_alignment
from monai_ext.ops.points.rigid import transform_points
from monai_ext.ops.teeth.arch import UNIVERSAL_TO_FDI
from monai_ext.phantoms import arch_phantom


def test_universal_numbers_map_to_fdi():
    assert UNIVERSAL_TO_FDI[[0, 1, 8, 9, 16, 17, 24, 25, 32]].tolist() == [0, 18, 11, 21, 28, 38, 31, 41, 48]


@pytest.mark.parametrize("jaw", ["upper", "lower"])
def test_pose_fitted_to_labels_recovers_arch_frame(jaw):
    mesh, labels = arch_phantom(jaw, 3, 1.0)
    aligned = transform_points(*compute_label_alignment(mesh, JawLabels(labels, jaw))).numpy()
    offsets = aligned - arch_phantom(jaw, 3, 1.0, posed=False)[0].vertices
    assert np.abs(offsets - offsets.mean(0)).max() < 2.5
