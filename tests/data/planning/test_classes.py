import nibabel
import numpy as np
import pytest
import torch
from monai.transforms import Compose
from PIL import Image

from monai_ext.data import (
    InputError,
    SegmentationWriter,
    SliceDataset,
    VolumeCacheDataset,
    inspect_lesion_case,
    inspect_volume_case,
    plan_lesion_training,
    plan_volume_training,
)
from monai_ext.transforms import (
    FilterPieces,
    LoadScand,
    LoadScanMaskd,
    MostLikelyClass,
    RandVolumePatchd,
    RandWarpedPatchd,
)
from tests.data.segmentation_cases import write_volume_case
from tests.data.slicer_files import describe_segment, write_nrrd

SIZE = (24, 20, 12)
BODY, LIVER, TUMOR, SPLEEN = MASKS = np.zeros((4, *SIZE), np.uint8)
BODY[1:23, 1:19], LIVER[2:12, 4:12, 3:8], TUMOR[4:7, 5:8, 4:6], SPLEEN[15:20, 4:10, 3:8] = 1, 1, 1, 1


def make_plan(cases, class_names=None, **options):
    is_volume = cases[0]["image"].suffix != ".png"
    inspect, plan = (
        (inspect_volume_case, plan_volume_training) if is_volume else (inspect_lesion_case, plan_lesion_training)
    )
    cases = [case | {"facts": inspect(case, **options)} for case in cases]
    return plan(cases, cases, class_names=class_names, **options)


def build_loader(plan, **options):
    return Compose([LoadScand("image"), LoadScanMaskd("label", plan=plan, **options)])


def load_classes(case, plan, **options):
    return build_loader(plan, **options)(case)["label"][0].numpy()


def write_slicer_case(directory, name, masks):
    """Write each of the named `masks` to its own layer."""
    segments = [describe_segment(key, 1, layer, Color="0 1 0") for layer, key in enumerate(masks)]
    return {
        "image": write_nrrd(directory / f"{name}.nrrd", BODY),
        "label": write_nrrd(directory / f"{name}.seg.nrrd", np.stack(list(masks.values())), segments=segments),
    }


def write_2d_case(directory, name, mask, palette=None):
    case = {"name": name, "image": directory / f"{name}.png", "label": directory / f"{name}_mask.png"}
    Image.fromarray(np.zeros(mask.shape[:2], np.uint8)).save(case["image"])
    image = Image.fromarray(mask)
    if palette:
        image.putpalette(palette)
    image.save(case["label"])
    return case


def make_stripes(*values, dtype=np.uint8):
    return np.repeat(np.array([[0, *values]], dtype), 6, axis=0).repeat(6, axis=1)


def write_label_as_prediction(case, plan, directory, **options):
    item = build_loader(plan)(case | {"name": "a"})
    writer = SegmentationWriter(directory / "out", plan=plan, **options)
    writer(item | {"pred": item["label"]})
    assert sorted(writer.outputs(item | case)) == sorted((directory / "out").iterdir())
    return writer.outputs(item | case)


def test_segments_are_matched_by_name_when_label_values_differ(tmp_path):
    cases = []
    for index, (name, liver, spleen) in enumerate([("left_liver", 1, 2), ("Left liver", 2, 1)]):
        segments = [describe_segment(name, liver), describe_segment("spleen", spleen)]
        label = write_nrrd(tmp_path / f"{index}.seg.nrrd", liver * LIVER + spleen * SPLEEN, segments=segments)
        cases.append({"image": write_nrrd(tmp_path / f"{index}.nrrd", BODY), "label": label})
    plan = make_plan(cases)
    assert (plan["classes"], plan["regions"]) == (["background", "left_liver", "spleen"], None)
    for case in cases:
        np.testing.assert_array_equal(load_classes(case, plan), LIVER + 2 * SPLEEN)
    label_map = {"image": cases[0]["image"], "label": write_nrrd(tmp_path / "plain.nrrd", LIVER + 2 * SPLEEN)}
    with pytest.raises(InputError, match=r"plain.nrrd: has no segment names"):
        make_plan([*cases, label_map])
    value_plan = make_plan([label_map], class_names=["left liver", "spleen"])
    np.testing.assert_array_equal(load_classes(cases[1], value_plan), LIVER + 2 * SPLEEN)


def test_nested_segments_are_kept_and_become_regions(tmp_path):
    case = write_slicer_case(tmp_path, "a", {"tumor": TUMOR, "liver": LIVER, "BODY": BODY, "Background": 1 - BODY})
    plan = make_plan([case])
    np.testing.assert_array_equal(load_classes(case, plan), BODY + LIVER + TUMOR)
    assert {region["name"]: region["classes"] for region in plan["regions"]} == {
        "BODY": [1, 2, 3],
        "liver": [2, 3],
        "tumor": [3],
    }


def test_segments_setting_selects_orders_and_merges(tmp_path):
    case = write_slicer_case(tmp_path, "a", {"BODY": BODY, "liver": LIVER, "GTV_1": TUMOR, "gtv2": SPLEEN})
    for segments, expected in [(["liver"], LIVER), ({"tumor": "GTV*", "organ": ["liver"]}, 2 * LIVER - TUMOR + SPLEEN)]:
        plan = make_plan([case], segments=segments)
        assert plan["classes"][1:] == list(segments)
        np.testing.assert_array_equal(load_classes(case, plan, segments=segments), expected)
    with pytest.raises(InputError, match=r"no case has a nonempty segment for 'livre'; the names are \['BODY'"):
        make_plan([case], segments=["livre"])


def test_unknown_segment_is_rejected_only_if_a_class_is_missing(tmp_path):
    plan = make_plan([write_slicer_case(tmp_path, "a", {"liver": LIVER, "tumor": TUMOR})])
    extra = write_slicer_case(tmp_path, "b", {"liver": LIVER, "tumor": TUMOR, "BODY": BODY})
    renamed = write_slicer_case(tmp_path, "c", {"liver": LIVER, "Tumour": TUMOR})
    np.testing.assert_array_equal(load_classes(extra, plan), LIVER + TUMOR)
    np.testing.assert_array_equal(load_classes(renamed, plan, segments={"tumor": "Tumour"}), LIVER + TUMOR)
    with pytest.raises(InputError, match=r"c.seg.nrrd: segments 'Tumour' match none of the model's classes"):
        LoadScanMaskd("label", plan=plan)(LoadScand("image")(renamed))


def test_one_file_per_class_is_matched_by_name(tmp_path):
    image = write_nrrd(tmp_path / "image.nrrd", BODY)
    files = {name: write_nrrd(tmp_path / f"{name}.nrrd", mask) for name, mask in [("liver", LIVER), ("spleen", SPLEEN)]}
    cases = [{"image": image, "label": files}, {"image": image, "label": {"spleen": files["spleen"]}}]
    plan = make_plan(cases)
    assert plan["classes"] == ["background", "liver", "spleen"]
    np.testing.assert_array_equal(load_classes(cases[1], plan), 2 * SPLEEN)


def test_label_schema_gives_names_regions_and_ignored_voxels(tmp_path):
    label = LIVER + TUMOR + 3 * SPLEEN
    schema = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "ignore": 3}
    case = write_volume_case(tmp_path, "a", label, label) | {"label_schema": schema}
    plan = make_plan([case])
    assert plan["classes"] == ["background", "label_1", "core"]
    assert plan["regions"] == [{"name": "whole", "classes": [1, 2]}, {"name": "core", "classes": [2]}]
    np.testing.assert_array_equal(load_classes(case, plan), np.where(SPLEEN, -1, label.astype(int)))
    with pytest.raises(InputError, match=r"a_mask.nii: has the mask value 3, but its data set declares only \[1, 2\]"):
        make_plan([case | {"label_schema": schema | {"ignore": None}}])

    augment = RandVolumePatchd(["image", "label"], (48, 40, 24), warp_prob=1.0, rotation=0.1)
    dataset = VolumeCacheDataset([case], build_loader(plan), tmp_path / "cache", augment, [[1] * 3, [1] * 3, [1.5] * 3])
    assert list(dataset.volume(0)["locations"]) == [1, 2]
    assert dataset[0]["label"].unique().tolist() == [-1, 0, 1, 2]


def test_slices_keep_ignored_pixels_and_fully_ignored_ones_are_not_sampled(tmp_path):
    masks = [make_stripes(1, 255), np.full((6, 18), 255, np.uint8)]
    cases = [write_2d_case(tmp_path, str(index), mask) for index, mask in enumerate(masks)]
    plan = make_plan(cases, ignore_values=[255])
    dataset = SliceDataset(cases, build_loader(plan), RandWarpedPatchd(["image", "label"], 32))
    assert dataset.weights.tolist() == [1, 0]
    assert dataset[0]["label"].unique().tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [([[1], [255]], [1]), ([[128, 255], [255]], [128, 255]), ([[1, 255]], [1, 255])],
)
def test_binary_encodings_are_one_class(tmp_path, masks, expected):
    cases = [write_2d_case(tmp_path, str(index), make_stripes(*values)) for index, values in enumerate(masks)]
    assert make_plan(cases)["label_values"] == expected


def test_rare_value_is_a_class(tmp_path):
    mask = make_stripes(*[1] * 20)
    mask[0, 0] = 2
    case = write_2d_case(tmp_path, "a", mask)
    np.testing.assert_array_equal(load_classes(case, make_plan([case])), mask)


def test_palette_colors_identify_classes_if_indices_conflict(tmp_path):
    both = write_2d_case(tmp_path, "a", make_stripes(1, 2), [0, 0, 0, 17, 17, 17, 53, 53, 53])
    one = write_2d_case(tmp_path, "b", make_stripes(1), [0, 0, 0, 53, 53, 53])
    plan = make_plan([both, one])
    assert plan["label_values"] == [17, 53]
    np.testing.assert_array_equal(load_classes(one, plan), make_stripes(2))


@pytest.mark.parametrize(
    ("mask", "palette"),
    [
        (make_stripes(17, 53), None),
        (make_stripes(255), None),
        (make_stripes(300, 1000, dtype=np.uint16), None),
        (make_stripes(1, 3), [0, 0, 0, 128, 0, 0, 9, 9, 9, 0, 128, 0]),
        (np.dstack([make_stripes(255, 0, 255), make_stripes(0, 200, 255), make_stripes(0, 0, 255)]), None),
    ],
    ids=["gray", "binary", "16-bit", "palette", "rgb"],
)
def test_2d_prediction_has_the_encoding_of_the_training_masks(tmp_path, mask, palette):
    case = write_2d_case(tmp_path, "a", mask, palette)
    (path,) = write_label_as_prediction(case, make_plan([case]), tmp_path)
    with Image.open(path) as actual, Image.open(case["label"]) as expected:
        np.testing.assert_array_equal(actual, mask)
        np.testing.assert_array_equal(actual.convert("RGB"), expected.convert("RGB"))


def test_300_classes_survive_caching_postprocessing_and_writing(tmp_path):
    label = np.kron(np.arange(301, dtype=np.int16).reshape(7, 43, 1), np.ones((2, 2, 2), np.int16))
    case = write_volume_case(tmp_path, "a", label, 3 * label)
    plan = make_plan([case])
    cached = VolumeCacheDataset([case], build_loader(plan), tmp_path / "cache").volume(0)["label"]
    np.testing.assert_array_equal(cached[0], label)
    scores = torch.from_numpy(label == np.arange(301)[:, None, None, None]).float()
    np.testing.assert_array_equal(FilterPieces()(MostLikelyClass()(scores))[0], label)
    for class_indices, expected in [(False, 3 * label), (True, label)]:
        (path,) = write_label_as_prediction(case, plan, tmp_path, class_indices=class_indices)
        np.testing.assert_array_equal(nibabel.load(path).dataobj, expected)


def test_slicer_output_has_names_colors_values_and_geometry(tmp_path):
    import nrrd

    directions, voxels = "(0,2,0) (-1,0,0) (0,0,3)", 17 * LIVER + 53 * SPLEEN
    segments = [describe_segment("liver", 17, Color="1 0.2 0"), describe_segment("Milz ü", 53)]
    case = {
        "image": write_nrrd(tmp_path / "a.nrrd", BODY, (4, 5, 6), directions=directions),
        "label": write_nrrd(tmp_path / "a.seg.nrrd", voxels, (4, 5, 6), segments, directions),
    }
    _, path = write_label_as_prediction(case, make_plan([case]), tmp_path)
    values, header = nrrd.read(str(path))
    np.testing.assert_array_equal(values, voxels)
    np.testing.assert_allclose(header["space directions"], [[0, 2, 0], [-1, 0, 0], [0, 0, 3]])
    np.testing.assert_allclose(header["space origin"], [4, 5, 6])
    assert [header[f"Segment0_{key}"] for key in ("Name", "LabelValue", "Color")] == ["liver", "17", "1 0.2 0"]
    assert "Segment1_Name:=Milz ü\n".encode() in path.read_bytes()
