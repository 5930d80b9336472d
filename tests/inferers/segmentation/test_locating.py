import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from nibabel import orientations

from monai_ext.data import InputError
from monai_ext.inferers import LocatingVolumeInferer, VolumeInferer

AIR, TISSUE = -2.0, 0.0
SPACING = [[0.9, 1, 1.1], [0.9, 1, 1.1], [1.8, 2, 2.2]]


class IntensityNetwork:
    """Predicts the class whose index is nearest to the intensity, and counts the voxels that it receives."""

    voxel_count = 0

    def __call__(self, windows):
        self.voxel_count += windows.numel()
        return -10 * (windows.clamp_min(0) - torch.arange(3.0).reshape(3, 1, 1, 1)).abs()


def make_body():
    values = np.full((90, 100, 80), AIR, np.float32)
    values[20:80, 10:90, 5:70] = TISSUE
    values[30:38, 40:50, 20:28], values[38:46, 44:52, 24:32] = 1, 2
    return values


def convert_to_image(values, orientation=((0, 1), (1, 1), (2, 1))):
    affine = np.diag([1.0, 1, 2, 1]) @ orientations.inv_ornt_aff(np.array(orientation), values.shape)
    stored = orientations.apply_orientation(values, np.array(orientation)).copy()
    return MetaTensor(torch.from_numpy(stored)[None, None], torch.from_numpy(affine))


def predict_classes(image, **options):
    network = IntensityNetwork()
    inferer = LocatingVolumeInferer((8, 8, 8), SPACING, 0.1, classes_only=True, window_voxels=2**20, **options)
    return inferer(image, network).as_tensor(), network.voxel_count


@pytest.mark.parametrize("orientation", [((0, 1), (1, 1), (2, 1)), ((1, -1), (2, 1), (0, -1))])
def test_cropping_saves_voxels_and_keeps_the_classes(orientation):
    image = convert_to_image(make_body(), orientation)
    classes, voxel_count = predict_classes(image)
    assert torch.equal(classes, image.as_tensor().clamp_min(0).byte())
    assert voxel_count == 76 * 96 * 78
    located_classes, located_count = predict_classes(image, coarse_factors=(2, 2, 1))
    assert torch.equal(located_classes, classes)
    assert located_count == 38 * 48 * 78 + 32 * 28 * 28


def test_class_that_the_coarse_pass_misses_is_still_segmented():
    values = make_body().clip(max=1)
    values[70, 80, 60] = 2
    classes, _ = predict_classes(convert_to_image(values), coarse_factors=(2, 2, 2))
    np.testing.assert_array_equal(classes[0, 0], values.clip(min=0))


def test_thin_branch_beyond_the_located_box_is_still_segmented():
    values = make_body()
    values[32, 50:88, 22] = 1
    classes, _ = predict_classes(convert_to_image(values), coarse_factors=(2, 2, 2))
    np.testing.assert_array_equal(classes[0, 0], values.clip(min=0))


def test_probabilities_are_background_outside_the_crop():
    image = convert_to_image(make_body())
    result = LocatingVolumeInferer((32, 32, 32), coarse_factors=(2, 2, 2))(image, IntensityNetwork())
    torch.testing.assert_close(result, VolumeInferer((32, 32, 32))(image, IntensityNetwork()), atol=1e-4, rtol=0)


def test_constant_volume_is_predicted_whole():
    classes, voxel_count = predict_classes(convert_to_image(np.ones((20, 30, 10), np.float32)))
    assert classes.all()
    assert voxel_count == 6000


def test_size_limit_applies_before_cropping():
    with pytest.raises(InputError, match="9 times as large"):
        predict_classes(convert_to_image(make_body()), trained_voxels=80_000)
