import torch

from monai_ext.transforms import (
    RandWarpedPatchd,
)


def test_warped_label_stays_aligned_and_keeps_its_classes():
    label = torch.zeros(1, 200, 120)
    label[:, 150:180, 20:50] = 2
    transform = RandWarpedPatchd(["image", "label"], 64, lesion_prob=1).set_random_state(0)
    for _ in range(20):
        patch = transform({"image": label * 5, "label": label})
        assert patch["label"].unique().tolist() == [0, 2]
        assert ((patch["image"] > 5) != (patch["label"] == 2)).sum() <= 1


def test_patch_without_warping_is_exact_crop():
    image = torch.arange(90.0 * 70).reshape(1, 90, 70)
    transform = RandWarpedPatchd("image", 8, rotation=0, zoom=0, elastic=0, flip=False).set_random_state(3)
    patch = transform({"image": image})["image"]
    row, column = divmod(round(float(patch[0, 0, 0])), 70)
    torch.testing.assert_close(patch, image[:, row : row + 8, column : column + 8], atol=0.01, rtol=0)
