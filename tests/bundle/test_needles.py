import json

import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine
from PIL import Image
from scipy.spatial.transform import Rotation

from monai_ext.bundle import evaluate_bundle, infer_bundle, open_workflow, read_metadata, train_bundle
from monai_ext.data import InputError, read_needle_cases
from monai_ext.ops import Needle
from monai_ext.phantoms import speckle_phantom, write_needle_phantoms
from monai_ext.transforms import LoadNeedleCase

SHAPE, SIZES = (56, 48, 40), (0.4, 0.4, 0.5)
NARROW_CNN = {"network_def#filters": [4, 4, 8, 8], "network_def#dense": [32, 32], "train#preprocessing#count": 16}
NARROW_VGG = {"network_def#channels": [8] * 5, "network_def#dense": [8, 8], "network_def#decoder": [16, 32]}
VGG_SAMPLES = {"network_def#convolutions": [1] * 5, "slice_size": 32, "slices_per_site": 6, "dice_weight": 1.0}
GABOR_SAMPLES = {"spacing": 0.5, "slice_size": 12, "batch_size": 2, "simulated_share": 0.0}
PRESETS = [
    ("needle_us_triplanar", "paper", NARROW_CNN | {"steps_per_epoch": 120, "needle_margin": 1.0}),
    ("needle_us_fcn", "paper", NARROW_VGG | VGG_SAMPLES | {"steps_per_epoch": 150}),
    ("needle_us_fcn", "gabor", GABOR_SAMPLES | {"steps_per_epoch": 60, "learning_rate": 0.2}),
]


def train_without_masks(bundle, directory, steps, **settings):
    for patient in range(3):
        image = speckle_phantom((44, 44, 44), seed=patient)
        nibabel.Nifti1Image(image, np.diag([0.5, 0.5, 0.5, 1])).to_filename(directory / f"scan{patient}.nii")
    overrides = {"phantom_backgrounds": 1, "warped_backgrounds": 1, "simulated_copies": 1} | settings
    train_bundle(
        bundle,
        directory,
        directory / "run",
        settings={"needle_free": True, "epochs": 1, "steps_per_epoch": steps} | overrides,
    )
    return directory / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_without_masks("needle_us_fcn", tmp_path_factory.mktemp("needle_free"), 80)


def create_scan(needle, affine):
    """Create a scan of `needle`, independently of `NeedleSimulator`."""
    points = apply_affine(affine, np.moveaxis(np.indices(SHAPE), 0, -1))
    echo = (0.5 + needle.depth(points) / 0.6).clip(0, 1) if needle else 0
    return (900 * (1 + 2 * echo) * np.random.default_rng(0).gamma(30, 1 / 30, SHAPE)).astype(np.int16)


def test_run_without_masks_is_marked_as_simulated(run):
    assert read_metadata(run)["monai_ext"]["simulated"]
    assert "the needles are simulated" in (run / "docs/README.md").read_text()


def test_run_stores_its_calibration(run):
    offsets = {
        json.loads((run / f"configs/{name}.json").read_text())["confidence_offset"] for name in ("train", "inference")
    }
    assert len(offsets) == 1
    assert open_workflow(run, "inference").parser.get_parsed_content("fit").transform.confidence_offset in offsets


@pytest.mark.slow
@pytest.mark.parametrize(("bundle", "preset", "settings"), PRESETS, ids=["cnn", "fcn", "gabor"])
def test_preset_overfits_one_volume_saves_and_infers(bundle, preset, settings, tmp_path):
    affine, shape = np.diag([0.5, 0.5, 0.5, 1]), (28, 20, 20)
    needle = Needle(np.array([0.0, 4, 4]), np.array([10.0, 6, 5]), 1.47)
    mask = needle.mask(shape, affine)
    for seed, name in enumerate(("train", "val")):
        image = (1 + 2 * mask) * np.random.default_rng(seed).gamma(30, 1 / 30, shape)
        nibabel.Nifti1Image(image, affine).to_filename(tmp_path / f"{name}.nii")
        nibabel.Nifti1Image(mask, affine).to_filename(tmp_path / f"{name}_mask.nii")
    rows = [f"{name}.nii,{name}_mask.nii,{name},{name}" for name in ("train", "val")]
    (tmp_path / "list.csv").write_text("\n".join(["image,label,patient,split", *rows]))
    common = {"epochs": 1, "spacing": 0.25, "beam_axis": 1, "phantom_backgrounds": 0, "learning_rate": 0.003}
    train_bundle(bundle, tmp_path / "list.csv", tmp_path / "run", preset, common | settings)
    infer_bundle(tmp_path / "run", [tmp_path / "train.nii"], tmp_path / "out", {"probabilities": True})

    predicted = nibabel.load(tmp_path / "out/train_prob.nii.gz").get_fdata() > 0.5
    assert 2 * (predicted * mask).sum() / (predicted.sum() + mask.sum()) > 0.6
    assert np.linalg.norm(json.loads((tmp_path / "out/train_needle.json").read_text())["tip_mm"] - needle.tip) < 2
    report = (tmp_path / "run/validation/report.html").read_text()
    assert ("Deconvnet" in report, "t-SNE" in report) == (preset == "paper", bundle == "needle_us_triplanar")


def test_scans_without_masks_require_needle_free_setting(run, tmp_path):
    (tmp_path / "scans").mkdir()
    nibabel.Nifti1Image(create_scan(None, np.eye(4)), np.diag([*SIZES, 1])).to_filename(tmp_path / "scans/new.nii")
    for job, bundle in ((train_bundle, "needle_us_triplanar"), (train_bundle, run), (evaluate_bundle, run)):
        with pytest.raises(InputError, match="needle_free=true"):
            job(bundle, tmp_path / "scans", tmp_path / "out")


@pytest.mark.slow
def test_cnn_detection_is_invariant_to_storage_and_has_no_false_positive(tmp_path):
    run, affine = train_without_masks("needle_us_triplanar", tmp_path, 200), np.diag([*SIZES, 1])
    needle = Needle(*apply_affine(affine, np.array([[55, 10, 12], [14, 32, 26]])), 1.47)
    original = nibabel.Nifti1Image(create_scan(needle, affine), affine)
    volumes = {
        "original": original,
        "reoriented": original.as_reoriented([[2, -1], [0, 1], [1, -1]]),
        "finer": nibabel.Nifti1Image(original.get_fdata().repeat(2, 2), affine @ np.diag([1, 1, 0.5, 1])),
        "empty": nibabel.Nifti1Image(create_scan(None, affine), affine),
    }
    for name, volume in volumes.items():
        volume.to_filename(tmp_path / f"{name}.nii")
    infer_bundle(run, [tmp_path / f"{name}.nii" for name in volumes], tmp_path / "out")
    *detections, empty = (json.loads((tmp_path / f"out/{name}_needle.json").read_text()) for name in volumes)
    assert not empty["found"]
    for result in detections:
        assert np.linalg.norm(result["tip_mm"] - needle.tip) < 2.5  # after 200 steps, the tip overshoots by up to 2 mm
        assert needle.locate(np.array(result["entry_mm"]))[1] < 0.5


def test_volume_and_sequence_outputs_are_in_ras_mm(run, tmp_path):
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = Rotation.random(rng=3).as_matrix() * SIZES, (30, -50, 12)
    needle = Needle(*apply_affine(affine, np.array([[55, 10, 12], [14, 32, 26]])), 1.47)
    with_needle, without = create_scan(needle, affine), create_scan(None, affine)
    nibabel.Nifti1Image(np.stack([without, with_needle], -1), affine).to_filename(tmp_path / "sequence.nii")
    in_microns = nibabel.Nifti1Image(with_needle, np.diag([1000, 1000, 1000, 1]) @ affine)
    in_microns.header.set_xyzt_units("micron")
    in_microns.to_filename(tmp_path / "single.nii")
    output_dir = tmp_path / "out"
    infer_bundle(run, [tmp_path / "sequence.nii", tmp_path / "single.nii"], output_dir, {"probabilities": True})

    sequence, single = (json.loads((output_dir / f"{name}_needle.json").read_text()) for name in ("sequence", "single"))
    assert [frame["found"] for frame in sequence["frames"]] == [False, True]
    assert sequence["frames"][0]["tip_mm"] is None
    assert [len(frame["needles"]) for frame in sequence["frames"]] == [0, 1]
    assert single["needles"][0].items() <= single.items()
    (markup,) = json.loads((output_dir / "single_needles.mrk.json").read_text())["markups"]
    np.testing.assert_allclose(markup["controlPoints"][-1]["position"], np.multiply(single["tip_mm"], [-1, -1, 1]))
    for result in (sequence, single):
        assert np.linalg.norm(result["tip_mm"] - needle.tip) < 1.5
        assert np.linalg.norm(result["entry_mm"] - needle.entry) < 2
        assert abs(needle.direction @ result["plane_normal"]) < 0.03
    masks, expected_mask = nibabel.load(output_dir / "sequence_pred.nii.gz"), needle.mask(SHAPE, affine)
    np.testing.assert_allclose(masks.affine, affine, atol=1e-4)
    first, second = np.moveaxis(masks.get_fdata(), -1, 0)
    assert not first.any()
    assert 2 * (second * expected_mask).sum() / (second.sum() + expected_mask.sum()) > 0.65
    assert nibabel.load(output_dir / "single_prob.nii.gz").shape == SHAPE
    red, _, blue = np.array(Image.open(output_dir / "single_plane.png").convert("RGB"), int).T
    assert (red - blue > 150).sum() > 50  # the needle is drawn


def test_invalid_volume_geometry_errors_name_files(run, tmp_path):
    grids = {
        "flat": ((30, 30, 1), 0.5),
        "meters": ((30, 30, 30), 0.0005),
        "coarse": ((30, 30, 30), 5),
        "oversized": ((140,) * 3, 2),
    }
    for name, (shape, size) in grids.items():
        nibabel.Nifti1Image(np.zeros(shape, np.uint8), np.diag([size] * 3 + [1])).to_filename(tmp_path / f"{name}.nii")
    nibabel.Nifti1Image(np.zeros((20, 20, 20), np.uint8), np.eye(4)).to_filename(tmp_path / "sizeless.nii")
    nibabel.Nifti1Image(np.zeros((20, 20, 20), np.uint8), np.diag([*SIZES, 1])).to_filename(tmp_path / "blank.nii")
    Image.new("L", (30, 30)).save(tmp_path / "frame.png")
    with pytest.raises(InputError) as error:
        infer_bundle(run, sorted(tmp_path.iterdir()), tmp_path / "out")
    for fragment in (
        "flat.nii: volume extent is 15 x 15 x 0.5 mm",
        "meters.nii: volume extent is",
        "too coarse",
        "voxel size is missing",
        "over 2^27",
        "png: image has no voxel size",
    ):
        assert fragment in str(error.value)
    assert json.loads((tmp_path / "out/blank_needle.json").read_text())["found"] is False


def test_missing_or_misnamed_mask_is_rejected(tmp_path):
    write_needle_phantoms(tmp_path, patients=2)
    (tmp_path / "labels/phantom01.nii.gz").unlink()
    with pytest.raises(InputError, match=r"phantom01.*has no label"):
        read_needle_cases(tmp_path)
    (tmp_path / "list.csv").write_text("image,needle\nimages/phantom00.nii.gz,labels/phantom00.nii.gz\n")
    with pytest.raises(InputError, match="name the mask column or key 'label'"):
        read_needle_cases(tmp_path / "list.csv")
    with pytest.raises(InputError, match="probably a mask"):
        LoadNeedleCase()({"image": tmp_path / "labels/phantom00.nii.gz"})


@pytest.mark.slow
def test_metadata_reflects_overridden_slice_count(tmp_path):
    run = train_without_masks("needle_us_fcn", tmp_path, 2, slices=3, spacing=1.0)
    assert read_metadata(run)["network_data_format"]["inputs"]["image"]["num_channels"] == 3
    assert open_workflow(run, "inference").parser.get_parsed_content("dense").gap == 1
