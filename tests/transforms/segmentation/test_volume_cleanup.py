import torch
from monai.data import MetaTensor

from monai_ext.transforms import ApplyDenseCRF, BlockwiseCRF, FilterPieces


def test_components_are_filtered_by_class_and_volume():
    classes = torch.zeros(1, 30, 6, 6, dtype=torch.uint8)
    classes[0, :4, :2, :2] = classes[0, 6:9, :2, :2] = 1
    classes[0, 12:15, :2, :2] = classes[0, 17:19, :2, :2] = classes[0, 19, 2, 2] = classes[0, 22:24, :2, :2] = 2
    expected = classes.clone()
    expected[0, 6:9] = expected[0, 22:24] = 0
    meta = {"affine": torch.diag(torch.tensor([2.0, 1, 1, 1])), "mm_per_unit": 1.0}
    assert torch.equal(FilterPieces(single=[1], min_mm3=[0, 17])(MetaTensor(classes, meta=meta)), expected)


def test_blockwise_crf_matches_whole_volume_crf_and_denoises(monkeypatch):
    monkeypatch.setattr("monai_ext.transforms.segmentation.volume_cleanup.BLOCK_SIZE", 12)
    torch.manual_seed(0)
    label = torch.zeros(1, 40, 20, 10)
    label[:, 6:18, 6:18, 2:8] = 1
    foreground = (0.3 + 0.4 * label + 0.15 * torch.randn(label.shape)).clamp(0.06, 0.94)
    foreground[:, 24:] = 0.001
    probabilities = torch.cat([1 - foreground, foreground])
    result = BlockwiseCRF(weight=3)(probabilities, 2 * label)
    expected = ApplyDenseCRF(0, 1, 3, 1, 0.5, standardize=False, iterations=5)(probabilities, 2 * label)
    torch.testing.assert_close(result, expected, atol=0.01, rtol=0)
    assert ((result[1:] > 0.5) != label).sum() < ((foreground > 0.5) != label).sum() / 5
