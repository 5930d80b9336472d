import numpy as np
import pytest

from monai_ext.transforms import RandVolumePatchd


def sample_patches(image, label, count, **options):
    transform = RandVolumePatchd(["image", "label"], **options).set_random_state(0)
    return [transform({"image": image, "label": label}) for _ in range(count)]


def test_classes_are_sampled_equally_regardless_of_size():
    label = np.zeros((1, 64, 32, 32), np.uint8)
    label[0, :20], label[0, 55, 20, 20] = 1, 2
    samples = sample_patches(label, label, 200, size=8, warp_prob=0, foreground_prob=1)
    small_class_count = sum((patch["label"] == 2).any() for patch in samples)
    assert 80 < small_class_count < 120
    assert sum((patch["label"] == 1).any() for patch in samples) == 200 - small_class_count


@pytest.mark.parametrize("warp_prob", [0, 1])
def test_thin_volume_with_empty_label_is_contained_in_patch(warp_prob):
    image, label = np.ones((2, 40, 40, 3), np.float32), np.zeros((1, 40, 40, 3), np.uint8)
    depths = set()
    for patch in sample_patches(image, label, 30, size=8, rotation=(0, 0, 3), warp_prob=warp_prob, fill=-2):
        assert patch["image"].shape == (2, 8, 8, 8)
        assert not patch["label"].any()
        line = patch["image"][0, 4, 4]
        np.testing.assert_allclose(np.sort(line), [-2] * 5 + [1] * 3, atol=1e-4)
        depths.add(int((line > 0).argmax()))
    assert len(depths) > 3


def test_image_and_label_share_warp_and_rotation_preserves_sphere():
    spacing = np.array([1, 1.5, 2])
    radius = np.linalg.norm((np.moveaxis(np.indices((41, 31, 25)), 0, -1) - (20, 15, 12)) * spacing, axis=-1)[None]
    label = (radius < 10).astype(np.uint8) * 3
    options = {"size": (40, 30, 24), "spacing": spacing, "warp_prob": 1, "rotation": 3, "flip_axes": (0, 1, 2)}
    for patch in sample_patches(10 - radius, label, 5, **options, zoom=0, elastic=0, fill=-9):
        assert set(np.unique(patch["label"])) == {0, 3}
        assert np.abs(patch["image"][(patch["image"] > 0) != (patch["label"] > 0)]).max(initial=0) < spacing.max() * 0.6
        extent = (np.ptp(np.argwhere(patch["label"][0]), axis=0) + 1) * spacing
        np.testing.assert_allclose(extent, 20, atol=2.1)


def test_only_voxels_covered_by_patch_are_read():
    large_volume = np.broadcast_to(np.float16(1), (1, 20_000, 20_000, 20_000))
    transform = RandVolumePatchd(["image", "label"], 8, warp_prob=0.5, foreground_prob=1).set_random_state(0)
    for _ in range(6):
        patch = transform({"image": large_volume, "label": large_volume, "locations": {1: np.array([[900, 900, 900]])}})
        np.testing.assert_allclose(patch["image"], 1, atol=1e-3)


def test_flip_exchanges_mirror_pairs():
    label = np.zeros((1, 8, 8, 8), np.int16)
    label[0, :2], label[0, 3:5], label[0, 6:], label[0, :, 0] = 3, 2, 1, -1
    samples = sample_patches(label, label, 20, size=8, warp_prob=0, mirror_pairs=[[1, 3]])
    assert {int(patch["image"][0, 0, 4, 4]) for patch in samples} == {1, 3}
    for patch in samples:
        np.testing.assert_array_equal(patch["label"], label)


def test_coarse_patch_averages_the_image_and_keeps_thin_classes():
    label = np.zeros((1, 8, 8, 4), np.uint8)
    label[0, 5, 2, 1] = 2
    samples = sample_patches(label, label, 200, size=4, warp_prob=0, coarse_factors=(2, 2, 1))
    coarse_patches = [patch for patch in samples if patch["image"].max() == 0.5]
    assert 10 < len(coarse_patches) < 30
    for patch in coarse_patches:
        assert np.argwhere(patch["label"] == 2).tolist() == np.argwhere(patch["image"]).tolist() == [[0, 2, 1, 1]]
