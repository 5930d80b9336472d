import numpy as np
import pytest
from scipy import ndimage

from monai_ext.data import InputError, read_scan
from monai_ext.data.modality import is_ct_image
from monai_ext.phantoms import lesion_phantom, volume_phantom
from monai_ext.transforms import NormalizeScan

MR = lesion_phantom()[0][None].astype(np.float32)
CT = volume_phantom()[0][None].astype(np.float32)


@pytest.mark.parametrize(
    "image",
    [MR * 1e-3, MR, MR * 1e4, (MR - MR.mean()) / MR.std(), ndimage.shift(MR * (MR.mean() < MR) * 8, (0, 0.5, 0.5))],
    ids=["small", "8-bit", "large", "z-scored", "ringing"],
)
def test_mr_is_accepted_at_any_scale(image):
    assert NormalizeScan(modality="MR")(image).shape == image.shape


def test_other_modality_is_rejected():
    assert NormalizeScan([-100, 200], modality="CT")(CT).shape == CT.shape
    with pytest.raises(InputError, match="the model was not trained on CT; set check_modality=false"):
        NormalizeScan(modality="MR")(CT)
    with pytest.raises(InputError, match="are not those of a CT"):
        NormalizeScan([-100, 200], modality="CT")(MR)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("openkbp/imagesTr/*", True), ("segmentation/msd_hippocampus/images*/*", False)],
)
def test_real_volumes_are_classified(real_data, pattern, expected):
    assert {is_ct_image(read_scan(path).values) for path in sorted(real_data.glob(pattern))[:5]} == {expected}
