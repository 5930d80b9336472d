import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from monai.data import MetaTensor
from scipy import ndimage, special
from scipy.spatial.transform import Rotation

from monai_ext.data import InputError, NeedleSiteDataset
from monai_ext.ops import Needle
from monai_ext.phantoms import NeedleSimulator, speckle_phantom
from monai_ext.transforms import (
    FitNeedle,
    LoadNeedleCase,
    LoadScan,
    NormalizeUltrasound,
    RandInsertNeedled,
    RandNeedlePlanes,
    RandNeedleSlices,
)
from monai_ext.transforms.needle.annotations import fit_annotation
from monai_ext.transforms.needle.samples import _Crop


def test_normalization_is_invariant_to_unit_offset_and_outliers():
    image = speckle_phantom((24, 24, 24))[None]
    image[:, :5] = 0
    expected = NormalizeUltrasound()(image)
    assert expected[expected > 0].mean() == pytest.approx(1, abs=1e-4)
    with_outliers = image.copy()
    with_outliers[0, 0, 0, :3] = -1e6, np.nan, np.inf
    for encoded in (image / 255, image * 257, image / 4 - 60, with_outliers):
        np.testing.assert_allclose(NormalizeUltrasound()(encoded), expected, atol=1e-4)
    assert not NormalizeUltrasound()(np.full((1, 4, 4, 4), 7.0)).any()


@pytest.mark.parametrize("encoding", ["noise", "ringing", "frame", "decibels", "white", "far below"])
def test_out_of_view_region_is_detected_for_any_encoding(encoding):
    inside = np.zeros((1, 40, 40, 40), bool)
    inside[:, 10:34, 6:30, 8:] = True
    image = inside * np.random.default_rng(0).gamma(6, 8, inside.shape)
    encoded = {
        "noise": image + ~inside * np.random.default_rng(1).integers(2, size=inside.shape),
        "ringing": ndimage.shift(image, [0, 0.1, 0.1, 0], order=3),
        "frame": np.pad(image[:, 1:-1, 1:-1, 1:-1], [(0, 0), *[(1, 1)] * 3], constant_values=255),
        "decibels": inside * (image / 4 - 60),
        "white": np.where(inside, image, 255),
        "far below": np.where(inside, image, -1000),
    }[encoding]
    result = NormalizeUltrasound()(encoded)
    assert not result[~ndimage.binary_dilation(inside, iterations=2)].any()
    assert result[inside].mean() == pytest.approx(1, abs=0.1)
    assert result[inside].std() > 0.3


@pytest.mark.parametrize(
    ("mask_name", "message"), [("ends", "no thin shaft"), ("cube", "no thin shaft"), ("blob", "on thin shafts")]
)
def test_invalid_mask_is_rejected_and_tip_label_sets_orientation(mask_name, message, tmp_path):
    def load_case(mask):
        for name, voxels in {"a": np.random.default_rng(0).random(mask.shape), "b": mask}.items():
            nibabel.Nifti1Image(voxels, np.diag([0.5, 0.5, 0.5, 1])).to_filename(tmp_path / f"{name}.nii")
        return LoadNeedleCase()({"image": tmp_path / "a.nii", "label": tmp_path / "b.nii"})

    masks = {name: np.zeros((40, 40, 40), np.uint8) for name in ("ends", "cube", "blob", "one")}
    masks["ends"][[2, 30], 5, 5] = masks["cube"][5:25, 5:25, 5:25] = masks["one"][:30, 5:7, 5:7] = 1
    masks["blob"][:] = masks["one"]
    masks["blob"][10:15, 25:30, 25:30] = 1
    with pytest.raises(InputError, match=rf"b\.nii.*{message}"):
        load_case(masks[mask_name])
    assert load_case(masks["one"])["truth"].tip[0] > 14
    masks["one"][0, 5, 5] = 2
    assert load_case(masks["one"])["truth"].tip[0] < 1


def test_tip_is_tracked_across_frames_and_other_needles_are_counted():
    affine, fit = np.diag([0.5, 0.5, 0.5, 1]), FitNeedle(spacing=0.5)
    needles = [Needle(np.array([5.0, 6, 6]), np.array([x, 6.0, 6]), 1.47) for x in (17, 21, 28, 28)]
    probabilities = np.stack([needle.mask((60, 40, 24), affine) for needle in needles])
    probabilities[3, :20, 30:33, 10:13] = 1
    fit(probabilities, 1.0 + probabilities)
    np.testing.assert_allclose([actual.tip for actual in fit.needles], [needle.tip for needle in needles], atol=0.6)
    assert [actual.tip_certain for actual in fit.needles] == [False, True, True, True]
    assert fit.others == [0, 0, 0, 1]


def test_insertion_preserves_existing_label_and_out_of_view_region():
    image, label = (
        MetaTensor(torch.ones(1, 40, 40, 40), torch.diag(torch.tensor([0.5, 0.5, 0.5, 1]))),
        torch.zeros(1, 40, 40, 40),
    )
    label[0, 0, 0, 0], image[:, :8] = 2, 0
    item = RandInsertNeedled("image", needle_key="truth").set_random_state(0)({"image": image, "label": label})
    assert item["label"][0, 0, 0, 0] == 2
    np.testing.assert_array_equal(item["label"][0] == 1, item["truth"].mask((40, 40, 40), image.affine.numpy()))
    assert not item["image"][:, :3].any()
    control = RandInsertNeedled("image", needle_key="truth", prob=0).set_random_state(0)({"image": image})
    assert control["truth"] is None
    assert not control["label"].any()


@pytest.mark.parametrize(("known", "expected"), [(None, 1.0), ([0.72, 1.47], 0.72), ([2.0], 1.0)])
def test_diameter_is_rounded_only_to_nearby_known_diameter(known, expected):
    affine = np.diag([0.25, 0.25, 0.25, 1])
    probabilities = Needle(np.array([0.0, 3, 3]), np.array([11.0, 6, 7]), 1.0).mask((64, 40, 40), affine)[None]
    fit = FitNeedle(diameters=known, spacing=0.25)
    mask = fit(probabilities, 1.0 + probabilities)
    assert fit.needles[0].diameter == pytest.approx(expected, abs=0.03)
    assert mask.sum() / probabilities.sum() == pytest.approx(expected**2, rel=0.1)


@pytest.mark.parametrize("beam_axis", [None, 2])
@pytest.mark.parametrize("transform_class", [RandNeedlePlanes, RandNeedleSlices])
@pytest.mark.parametrize("simulated", [False, True])
def test_positive_labels_coincide_with_bright_pixels(transform_class, beam_axis, simulated, tmp_path):
    affine = np.diag([0.3, -0.4, 0.25, 1])
    mask = Needle(np.array([0.0, -4, 5]), np.array([14.0, -12, 11]), 1.47).mask((70, 50, 80), affine)
    image = 40 + 160 * mask * (not simulated) + np.random.default_rng(0).integers(4, size=mask.shape)
    image[0] = 0
    case = {"image": tmp_path / "a.nii"} | ({} if simulated else {"label": tmp_path / "a_mask.nii"})
    for path, voxels in zip(case.values(), (image, mask), strict=False):
        nibabel.Nifti1Image(voxels.astype(np.uint8), affine).to_filename(path)
    transform = transform_class(has_beam=beam_axis is not None, simulator=NeedleSimulator(brightness=(4, 4)))
    dataset = NeedleSiteDataset([case], LoadNeedleCase(), transform, beam_axis=beam_axis, simulated_share=0)
    transform.set_random_state(0)  # after constructing the dataset, whose Compose reseeds the transform
    # A simulated needle has dark gaps and shadows by design. With 40 items, their fraction exceeds 15% for 2% of seeds.
    item_count = 200 if simulated else 40
    items = [dataset[index] for index in range(0, len(dataset), len(dataset) // item_count)]
    images, labels = (torch.cat([item[key] for item in items]) for key in ("image", "label"))
    pixels = images[:, 4] if transform_class is RandNeedleSlices else images[:, 0, 10, 10]
    assert pixels[labels > 0.9].quantile(0.15) > pixels[labels == 0].median() + 0.6
    if transform_class is RandNeedlePlanes:
        assert 0.04 < (labels > 0.5).float().mean() < 0.5
        assert set(items[0]["index"].tolist()) == {-1, 0}


@pytest.mark.parametrize("size", [1, 13, 32])
def test_simulated_label_matches_exhaustive_pixel_test(size):
    rng = np.random.default_rng(size)
    needle = Needle(np.array([1.0, 3, 4]), np.array([18.0, 14, 12]), 0.72, np.array([0, 0.4, -0.55]))
    centers = needle.at(rng.uniform(0, needle.length, 20)) / 0.5 + rng.normal(0, 0.5, (20, 3))
    frames = Rotation.random(20, rng=rng).as_matrix()
    pixels = np.moveaxis(np.indices((size, size)), 0, -1) - (size - 1) / 2
    points = centers[:, None, None] + np.einsum("ija,nab->nijb", pixels, frames[:, 1:])
    expected = (0.5 + needle.depth(0.5 * points) / 0.2).clip(0, 1)
    crop = _Crop(np.ones((44,) * 3), 0.5, np.zeros(3), None, needle.direction, needle.direction, [needle])
    assert expected.sum() > 1
    np.testing.assert_allclose(crop.compute_labels(centers, frames, size), expected, atol=1e-5)


def test_warped_backgrounds_have_distinct_shapes_and_unit_mean(tmp_path):
    nibabel.Nifti1Image(speckle_phantom((24, 24, 24)), np.diag([0.5, 0.5, 0.5, 1])).to_filename(tmp_path / "a.nii")
    dataset = NeedleSiteDataset([{"image": tmp_path / "a.nii"}], LoadNeedleCase(), RandNeedlePlanes(), variants=3)
    volumes = {id(item["volume"]): item["volume"].astype(float) for item in dataset.data}.values()
    assert len({volume.shape for volume in volumes}) == 4
    assert [volume[volume > 0].mean() for volume in volumes] == pytest.approx([1] * 4, abs=0.01)
    assert dataset.weights.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "file_name",
    [
        "rgb.nii",
        "vector.nii",
        "rgb.nrrd",
        "rgba.mha",
    ],
)
def test_color_components_are_not_treated_as_frames(file_name, tmp_path):
    def load_volume(colors):
        if file_name == "rgb.nii":
            voxels = colors.view([(name, np.uint8) for name in "RGB"])[..., 0]
            nibabel.Nifti1Image(voxels, np.diag([0.5, 0.5, 0.5, 1])).to_filename(tmp_path / file_name)
        else:
            voxels = np.insert(colors, 3, 255, -1) if file_name == "rgba.mha" else colors
            SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels.transpose(2, 1, 0, 3), True), tmp_path / file_name)
        return NormalizeUltrasound()(LoadScan()(tmp_path / file_name))

    gray = speckle_phantom((12, 14, 16)).astype(np.uint8)
    np.testing.assert_allclose(load_volume(np.stack([gray] * 3, -1)), NormalizeUltrasound()(gray[None]), atol=1e-6)
    tinted = (gray[..., None] * [1, 0.9, 0.7]).round().astype(np.uint8)
    tinted[0, 0, 0] = 0, 200, 200  # an annotation
    np.testing.assert_allclose(load_volume(tinted)[:, 1:], NormalizeUltrasound()(gray[None])[:, 1:], atol=0.1)
    tinted[:4, :4] = 200, 0, 0
    with pytest.raises(InputError, match="is in color"):
        load_volume(tinted)


def test_three_frames_are_one_volume_only_if_identical(tmp_path):
    frames = np.random.default_rng(0).integers(1, 255, (8, 8, 8, 3), np.uint8)
    header = "NRRD0005\ntype: uchar\ndimension: 4\nsizes: 3 8 8 8\nkinds: list domain domain domain\nencoding: raw\n\n"
    (tmp_path / "a.seq.nrrd").write_bytes(header.encode() + frames.tobytes())
    nibabel.Nifti1Image(frames[..., [0, 0, 0]], np.eye(4)).to_filename(tmp_path / "gray.nii")
    assert [len(NormalizeUltrasound()(LoadScan()(tmp_path / name))) for name in ("a.seq.nrrd", "gray.nii")] == [3, 1]


def test_dataset_slice_returns_subset_with_original_indices(tmp_path):
    nibabel.Nifti1Image(speckle_phantom((24, 24, 24)), np.diag([0.5, 0.5, 0.5, 1])).to_filename(tmp_path / "a.nii")
    subset = NeedleSiteDataset([{"image": tmp_path / "a.nii"}], LoadNeedleCase(), RandNeedlePlanes(count=256))[5:7]
    assert [set(item["index"].tolist()) for item in subset] == [{-1, 5}, {-1, 6}]


@pytest.mark.parametrize("values", [(1, 1, 1), (1, 2, 3), (255, 255, 255)])
def test_mask_with_crossing_needles_and_a_stray_component_yields_each_needle(values):
    affine, classes = np.diag([0.5, 0.5, 0.5, 1]), np.zeros((40, 40, 24), np.uint8)
    ends = [[[0, 4, 5], [15, 5, 5]], [[0, 9, 5], [12, 9, 6]], [[7, 0, 5], [8, 15, 5]]]
    needles = [Needle(*np.array(pair, float), diameter) for pair, diameter in zip(ends, (1.47, 0.9, 1.47), strict=True)]
    for needle, value in zip(needles, values, strict=True):
        classes[needle.mask(classes.shape, affine) > 0] = value
    classes[34:37, 34:37, 18:22] = 1
    actual = sorted(fit_annotation(classes, np.ones(classes.shape), affine, None), key=lambda needle: needle.tip[1])
    np.testing.assert_allclose([needle.tip for needle in actual], [needle.tip for needle in needles], atol=0.7)


@pytest.mark.parametrize(
    "second_ends", [[[0, 7, 5], [12, 7, 5]], [[2, 0, 6.8], [3, 15, 6.8]]], ids=["parallel", "crossing"]
)
def test_needle_with_value_2_is_not_the_tip_marker_of_an_adjacent_needle(second_ends):
    affine, classes = np.diag([0.5, 0.5, 0.5, 1]), np.zeros((40, 40, 24), np.uint8)
    needles = [Needle(*np.array(ends, float), 1.47) for ends in ([[0, 5, 5], [16, 5, 5]], second_ends)]
    for value, needle in enumerate(needles, 1):
        classes[needle.mask(classes.shape, affine) > 0] = value
    actual = fit_annotation(classes, np.ones(classes.shape), affine, None)
    np.testing.assert_allclose([needle.tip for needle in actual], [needle.tip for needle in needles], atol=0.7)


def test_tip_marker_overrides_the_field_of_view_and_is_part_of_the_shaft():
    affine = np.diag([0.5, 0.5, 0.5, 1])
    classes = Needle(np.array([0.0, 5, 5]), np.array([16.0, 5, 5]), 0.9).mask((40, 20, 20), affine).astype(np.uint8)
    classes[:10] *= 2
    (actual,) = fit_annotation(classes, np.ones(classes.shape), affine, None)
    np.testing.assert_allclose([actual.entry, actual.tip], [[16, 5, 5], [0, 5, 5]], atol=0.5)


def test_confidence_offset_shifts_log_odds_and_decision():
    probabilities = Needle(np.array([0.0, 3, 3]), np.array([6.0, 4, 4]), 1.47).mask(
        (30, 16, 16), np.diag([0.5] * 3 + [1])
    )[None]
    plain, shifted = FitNeedle(spacing=0.5), FitNeedle(spacing=0.5, confidence_offset=-6)
    assert plain(probabilities, 1.0 + probabilities).any()
    assert not shifted(probabilities, 1.0 + probabilities).any()
    assert special.logit(shifted.confidences[0]) == pytest.approx(special.logit(plain.confidences[0]) - 6)
