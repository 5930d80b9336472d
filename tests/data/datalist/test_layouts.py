import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
from PIL import Image

from monai_ext.data import InputError, read_cases, read_inputs
from monai_ext.transforms import LoadScand
from tests.data.datalist.case_files import create_files, get_skipped_files


def get_relative(value, root):
    if isinstance(value, dict):
        return {key: get_relative(entry, root) for key, entry in value.items()}
    if isinstance(value, list):
        return [get_relative(entry, root) for entry in value]
    return value.relative_to(root).as_posix() if isinstance(value, Path) else value


def list_names(label):
    return [label] if isinstance(label, str) else list(label.values() if isinstance(label, dict) else label)


def write_volume(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(np.full((2, 3, 4), value, np.uint8)), path)


ISIC_2018 = "ISIC2018_Task1-2_{0}_Input/ISIC_{1}.jpg", "ISIC2018_Task1_{0}_GroundTruth/ISIC_{1}_segmentation.png"
ISIC_2017 = "ISIC-2017_{0}_Data/ISIC_{1}.jpg", "ISIC-2017_{0}_Part1_GroundTruth/ISIC_{1}_segmentation.png"
ACDC = "database/{0}/patient{1}/patient{1}_frame{2}.nii.gz", "database/{0}/patient{1}/patient{1}_frame{2}_gt.nii.gz"
BUSI = "Dataset_BUSI_with_GT/{0}/{0} (1){1}.png"
# For each layout: the label of each image, and the files that are skipped.
LAYOUTS = {
    "ISIC 2018": (
        dict([name.format(*fields) for name in ISIC_2018] for fields in [("Training", "0000000"), ("Test", "0012169")]),
        ["ISIC2018_Task2_Training_GroundTruth_v3/ISIC_0000000_attribute_globules.png"],
    ),
    "ISIC 2017": (
        dict([name.format(*fields) for name in ISIC_2017] for fields in [("Training", "001"), ("Test_v2", "002")]),
        ["ISIC-2017_Training_Data/ISIC_001_superpixels.png", "ISIC-2017_Test_v2_Data/ISIC_002_superpixels.png"],
    ),
    "ACDC": (
        dict(
            [name.format(*patient, frame) for name in ACDC]
            for patient in [("training", "001"), ("testing", "101")]
            for frame in ("01", "12")
        ),
        ["database/training/patient001/patient001_4d.nii.gz", "database/testing/patient101/patient101_4d.nii.gz"],
    ),
    "BUSI": (
        {
            BUSI.format("benign", ""): [BUSI.format("benign", suffix) for suffix in ("_mask", "_mask_1", "_mask_2")],
            BUSI.format("normal", ""): BUSI.format("normal", "_mask"),
        },
        [],
    ),
    "MONAI Label": (
        {"a.nii.gz": "labels/final/a.nii.gz", "b.nii.gz": "labels/final/b.seg.nrrd"},
        ["labels/original/a.nii.gz", "labels/original/c.nii.gz", "c.nii.gz", "d.nii.gz", "e.nii.gz"],
    ),
    "TotalSegmentator": (
        {
            "s0000/ct.nii.gz": {name: f"s0000/segmentations/{name}.nii.gz" for name in ("liver", "rib_left_1")},
            "s0001/ct.nii.gz": {"liver": "s0001/segmentations/liver.nii.gz"},
        },
        ["s0001/ct_copy.nii.gz"],
    ),
    "directory per case": ({"images/c1.nii": {name: f"masks/c1/{name}.nii" for name in ("Liver", "spleen")}}, []),
    "directory per class": ({"images/c1.png": {name: f"masks/{name}/c1.png" for name in ("cup", "disc")}}, []),
    "class suffix": ({"c1.nii": {name: f"c1_{name}_mask.nii" for name in ("liver", "tumor")}}, []),
    "class after label word": ({"c1.nii": {name: f"c1_seg_{name}.nii" for name in ("liver", "tumor")}}, []),
    "dcmrtstruct2nii": ({"p1/image.nii": {name: f"p1/mask_{name}.nii" for name in ("GTV-1", "Lung")}}, []),
    "Slicer": (
        {
            "ann/ct.nrrd": "ann/Segmentation.seg.nrrd",
            "bob/3 Unnamed Series.nrrd": "bob/Segmentation_1.seg.nrrd",
            "cy/MRHead.nrrd": "cy/Segmentation-Segment_1-label.nrrd",
            "dan/CT.nrrd": "dan/CT-label.nrrd",
        },
        ["ann/2024-05-01-Scene.png", "ann/Segmentation-label.nrrd"],
    ),
    "label word inside names": ({"liver_img_1.png": "liver_mask_1.png", "my_seg_2.png": "my_seg_2_mask.png"}, []),
    "label word in a shared directory": ({"liver_seg/images/a.png": "liver_seg/masks/a.png"}, []),
    "one sequence": ({"c1_ct.nii": "c1_seg.nii", "c2_ct.nii": "c2_seg.nii"}, []),
    "stray files": (
        {f"images/{index}.png": f"masks/{index}.png" for index in range(4)},
        ["images/9.png", "overview.png"],
    ),
    "stray mask": (
        {f"images/{index}.png": f"masks/{index}.png" for index in range(4)},
        ["masks/8.png", "overview.png"],
    ),
    "stray image and further lesion": (
        {"benign/a.png": ["benign/a_mask.png", "benign/a_mask_1.png"], "benign/b.png": "benign/b_mask.png"},
        ["benign/screenshot.png"],
    ),
    "BIDS derivatives": (
        {f"sub-{n}/anat/sub-{n}_T1w.nii": f"derivatives/labels/sub-{n}/anat/sub-{n}_T1w_seg.nii" for n in (1, 2)},
        [],
    ),
    "KiTS": (
        {f"case_{index}/imaging.nii": f"case_{index}/segmentation.nii" for index in range(2)},
        [f"case_{index}/instances/kidney_instance-1_annotation-1.nii" for index in range(2)],
    ),
    "Slicer screenshots and predictions": (
        {f"p{index}/ct{index}.nrrd": f"p{index}/Segmentation.seg.nrrd" for index in range(2)},
        ["p0/Scene.png", "p1/Scene.png", "out/ct0_pred.nii.gz", "out/ct0_pred.seg.nrrd"],
    ),
    "prediction with a mask": ({"x.png": "x_mask.png", "x_prob.png": "x_prob_mask.png"}, ["x_pred.png"]),
}


@pytest.mark.parametrize(("pairs", "skipped"), LAYOUTS.values(), ids=LAYOUTS)
def test_layout_is_paired_and_other_files_are_named(tmp_path, caplog, pairs, skipped):
    create_files(tmp_path, *pairs, *(name for label in pairs.values() for name in list_names(label)), *skipped)
    cases = get_relative(read_cases(tmp_path), tmp_path)
    assert {case["image"]: case["label"] for case in cases} == pairs
    assert set(get_skipped_files(caplog, tmp_path)) == set(skipped)
    assert all(case.get("split", "train") == "train" for case in cases if "test" not in case["image"].lower())
    assert all(case["split"] == "test" for case in cases if "test" in case["image"].lower())


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["p1/ct.nii", "p1/mask_rater1.nii", "p1/mask_rater2.nii"], "could be its mask"),
        (["x.nii", "x_seg1.nii", "x_seg2.nii"], "could be its mask"),
        (["p1/ct.nrrd", "p1/Segmentation.seg.nrrd", "p1/Segmentation_1.seg.nrrd"], "could be its mask"),
        (["p1/a.nrrd", "p1/b.nrrd", "p1/Segmentation.seg.nrrd"], "has no label"),
        (["p1/a.png", "p1/a_mask.png", "p1/b.png", "p1/c_mask.png"], "b.png: has no label"),
        (
            [*(f"p{n}/{name}.nii" for n in range(20) for name in ("ct", "mask")), "p99/ct.nii", "p99/roi.nii"],
            "roi.nii pairs with no image",
        ),
        (["p1/slice3.png", "p1/slice4_mask.png"], "has no label"),
        (["p1/images/3.png", "p2/masks/3.png"], "has no label"),
        ([*(f"{index}.png" for index in range(6)), *(f"{index}_mask.png" for index in range(4))], "4.png: has no"),
    ],
)
def test_ambiguous_or_missing_masks_are_rejected(tmp_path, names, cause):
    create_files(tmp_path, *names)
    with pytest.raises(InputError, match=cause):
        read_cases(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["images/case9.png", "masks/case09.png"],
        ["images/case9.jpg", "masks/case09.png"],
        ["images/x.png", "masks/x.npy"],
        ["images/x.png", "images/x_msak.png"],
        ["val/images/x.png", "val/masks/y.png"],
        ["test/images/x.png", "test/masks/y.png"],
        [f"normal/{index}.jpg" for index in range(30, 40)],
    ],
)
def test_pairing_error_is_not_skipped_as_stray(tmp_path, names):
    create_files(tmp_path, *(f"{role}/{index}.png" for role in ("images", "masks") for index in range(20)), *names)
    with pytest.raises(InputError, match=f"{names[0]}: has no label"):
        read_cases(tmp_path)


@pytest.mark.parametrize(
    ("names", "separator", "sequences", "patient_count"),
    [
        (["BraTS20_Training_001", "BraTS20_Training_355"], "_", ["t1", "t1ce", "t2", "flair"], 2),
        (["Brats18_2013_2_1", "Brats18_2013_3_1", "Brats18_CBICA_AAB_1"], "_", ["t1", "t1ce", "t2", "flair"], 3),
        (["BraTS-GLI-00002-000", "BraTS-GLI-00002-001", "BraTS-MEN-00002-000"], "-", ["t1n", "t1c", "t2w", "t2f"], 2),
    ],
)
def test_brats_sequences_become_channels(tmp_path, names, separator, sequences, patient_count):
    channels = [[f"{name}/{name}{separator}{sequence}.nii.gz" for sequence in sequences] for name in names]
    masks = [
        f"{name}/" + ("W39_1998.09.19_Segm.nii" if "355" in name else f"{name}{separator}seg.nii") for name in names
    ]
    create_files(tmp_path, *masks, *(path for paths in channels for path in paths))
    cases = get_relative(read_cases(tmp_path), tmp_path)
    assert [(case["channel_paths"], case["label"]) for case in cases] == list(zip(channels, masks, strict=True))
    assert len({case["patient"] for case in cases}) == patient_count
    assert [
        case["channel_paths"] for case in get_relative(read_inputs(tmp_path, channel_files=4), tmp_path)
    ] == channels


def test_sequences_are_loaded_in_the_order_of_the_model(tmp_path):
    for value, name in enumerate(["t1n", "t1c", "t2w", "t2f", "seg"]):
        write_volume(tmp_path / f"p1-{name}.nii.gz", value)
    (case,) = read_cases(tmp_path)
    for names, expected in [
        (None, [0, 1, 2, 3]),
        (["FLAIR", "T1w", "t1gd", "T2w"], [3, 0, 1, 2]),
        (["T2", "T1"], [2, 0]),
    ]:
        image = LoadScand("image", len(expected), channel_names=names)(case)["image"]
        assert image[:, 0, 0, 0].tolist() == expected
    with pytest.raises(InputError, match="but the model requires 0000, 0001, 0002, 0003"):
        LoadScand("image", 4, channel_names=["0000", "0001", "0002", "0003"])(case)


CHANNELS = ["imagesTr/c_001_0000.nii.gz", "imagesTr/c_001_0001.nii.gz"]
NNUNET_V1 = {
    "modality": {"1": "ADC", "0": "T2"},
    "labels": {"0": "background", "1": "PZ", "2": "TZ"},
    "training": [{"image": "./imagesTr/c_001.nii.gz", "label": "./labelsTr/c_001.nii.gz"}],
    "test": ["./imagesTs/c_002.nii.gz"],
}
NNUNET_V2 = {
    "channel_names": {"0": "T2", "1": "ADC"},
    "labels": {"background": 0, "gland": [1, 2], "TZ": [2], "ignore": 3},
    "regions_class_order": [1, 2],
    "file_ending": ".nii.gz",
}
NNUNET_V2_LIST = NNUNET_V2 | {"dataset": {"c_001": {"images": CHANNELS, "label": "labelsTr/c_001.nii.gz"}}}
V1_SCHEMA = {"labels": {"background": 0, "PZ": 1, "TZ": 2}, "ignore": None, "regions_class_order": None}
V2_SCHEMA = {"labels": {"background": 0, "gland": [1, 2], "TZ": 2}, "ignore": 3, "regions_class_order": [1, 2]}


@pytest.mark.parametrize("source", ["..", ".", "dataset.json"])
@pytest.mark.parametrize(
    ("content", "schema"), [(NNUNET_V1, V1_SCHEMA), (NNUNET_V2, V2_SCHEMA), (NNUNET_V2_LIST, V2_SCHEMA)]
)
def test_nnunet_dataset_gives_channels_and_schema(tmp_path, source, content, schema):
    root = tmp_path / "Dataset005_Prostate_Seg"
    create_files(root, *CHANNELS, "labelsTr/c_001.nii.gz", "imagesTs/c_002_0000.nii.gz", "imagesTs/c_002_0001.nii.gz")
    (root / "dataset.json").write_text(json.dumps(content))
    (case,) = get_relative(read_cases(root / source), root)
    assert (case["channel_paths"], case["label"]) == (CHANNELS, "labelsTr/c_001.nii.gz")
    assert case["label_schema"] == schema | {"channel_names": ["T2", "ADC"]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"channel_names": {"0": "T2", "1": "ADC", "2": "DWI"}}, "has 2 channel files, but dataset.json declares 3"),
        ({"regions_class_order": None}, "one value for each of the 2 regions"),
        ({"labels": {"liver": "large"}}, "the entry 'liver' of 'labels' is 'large'"),
    ],
)
def test_invalid_nnunet_dataset_is_rejected(tmp_path, change, cause):
    create_files(tmp_path, *CHANNELS, "labelsTr/c_001.nii.gz")
    (tmp_path / "dataset.json").write_text(json.dumps(NNUNET_V2 | change))
    with pytest.raises(InputError, match=cause):
        read_cases(tmp_path)


def test_two_dimensional_channel_files_are_joined(tmp_path):
    for index in range(3):
        Image.new("L", (4, 4), 10 * index).save(tmp_path / f"c_{index:04}.png")
    create_files(tmp_path, "c_mask.png")
    for (case,) in (read_cases(tmp_path), read_inputs(tmp_path, channel_files=3)):
        assert LoadScand("image", 3)(case)["image"][:, 0, 0].tolist() == [0, 10, 20]


@pytest.mark.parametrize(("values", "ignore"), [([0, 15, 255], 255), ([0, 255, 255], None)])
def test_voc_layout_gives_splits_classes_and_border(tmp_path, caplog, values, ignore):
    root, stems = tmp_path / "VOCdevkit/VOC2012", ["2007_000032", "2008_000032", "2008_000040"]
    create_files(root, *(f"JPEGImages/{stem}.jpg" for stem in stems), f"SegmentationObject/{stems[0]}.png")
    create_files(root, "SegmentationClass/.keep", "ImageSets/Segmentation/val.txt")
    (root / "ImageSets/Segmentation/val.txt").write_text(f"{stems[1]}\r\n")
    for stem in stems[:2]:
        mask = Image.fromarray(np.array([values], np.uint8))
        mask.putpalette(list(range(256)) * 3)
        mask.save(root / f"SegmentationClass/{stem}.png")
    first, second = read_cases(tmp_path)
    assert (first["label"], first.get("split"), second["split"]) == (
        root / f"SegmentationClass/{stems[0]}.png",
        None,
        "val",
    )
    assert (first["label_schema"]["labels"]["person"], first["label_schema"]["ignore"]) == (15, ignore)
    assert set(get_skipped_files(caplog, root)) == {f"JPEGImages/{stems[2]}.jpg", f"SegmentationObject/{stems[0]}.png"}
    assert [case["image"].stem for case in read_inputs(tmp_path)] == stems


def test_inputs_named_like_predictions_are_processed_or_named(tmp_path, caplog):
    create_files(tmp_path, "x.png", "out/x_pred.png", "high_prob.png", "on_pred.png")
    assert [case["image"].name for case in read_inputs(tmp_path)] == ["high_prob.png", "on_pred.png", "x.png"]
    assert list(get_skipped_files(caplog, tmp_path)) == ["out/x_pred.png"]
