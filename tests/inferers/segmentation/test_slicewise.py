import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch import nn

from monai_ext.inferers import SlicewiseInferer


@pytest.mark.parametrize(
    "orientation", [[[0, -1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]], [[1, 1], [0, -1], [2, -1]]]
)
def test_prediction_is_invariant_to_stored_axis_order(orientation):
    torch.manual_seed(0)
    network = nn.Conv2d(1, 2, 3, padding=1).requires_grad_(False)

    def predict_volume(volume):
        image = MetaTensor(volume.get_fdata(dtype=np.float32).copy()[None, None], volume.affine[None], {})
        image.is_batch = True
        return nibabel.Nifti1Image(SlicewiseInferer()(image, network)[0, 1].numpy(), volume.affine)

    volume = nibabel.Nifti1Image(torch.rand(9, 12, 7).numpy(), np.diag([1.0, 1, 1.2, 1]))
    expected = predict_volume(volume).as_reoriented(orientation).get_fdata()
    np.testing.assert_allclose(predict_volume(volume.as_reoriented(orientation)).get_fdata(), expected, atol=1e-6)


@pytest.mark.parametrize(("size", "options"), [((50, 70), {"zoom": 0.5}), ((20, 1500), {"mirror": True})])
def test_zoom_mirroring_and_sliding_windows_preserve_alignment(size, options):
    image = torch.zeros(1, 1, *size)
    image[..., 4:16, 20:-10] = 1
    result = SlicewiseInferer(**options)(image, lambda batch: 2 * torch.cat([1 - batch, batch], dim=1))
    assert (result.argmax(1, keepdim=True) != image).sum() <= 4 * ("zoom" in options)  # zooming rounds the corners
