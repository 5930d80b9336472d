import gzip

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.bundle import held_out_cases, open_workflow
from monai_ext.bundle.split_record import anonymize_split, describe_split, read_split
from monai_ext.data import InputError, write_imzml, write_json, write_mesh, write_pyramid
from monai_ext.phantoms import arch_phantom, histology_phantom, maldi_phantom, volume_phantom


def write_case(directory, patient, files):
    (directory / patient).mkdir()
    for name, content in files.items():
        (directory / patient / name).write_bytes(content)
    return {"image": directory / patient / next(iter(files)), "patient": patient}


@pytest.mark.parametrize(
    "files",
    [
        lambda voxels: {"image.mhd": b"one header", "image.raw": voxels},
        lambda voxels: {"image.nii": bytes(2**21) + voxels + bytes(2**21)},
    ],
)
def test_volume_digest_covers_all_voxels(tmp_path, files):
    trained, copy, new = (
        write_case(tmp_path, name, files(voxels)) for name, voxels in {"a": b"1", "b": b"1", "c": b"2"}.items()
    )
    write_json(tmp_path / "split.json", describe_split({"train": [trained], "val": []}, None))
    assert held_out_cases([copy, new], tmp_path)["cases"] == [new]


def test_converted_training_file_adds_bias_note(tmp_path):
    write_json(
        tmp_path / "split.json",
        describe_split({"train": [write_case(tmp_path, "a", {"x7.nii.gz": b"1"})], "val": []}, None),
    )
    assert (
        "optimistically biased" in held_out_cases([write_case(tmp_path, "b", {"x7.nii": b"2"})], tmp_path)["notes"][0]
    )


def write_tile(path, seed):
    pixels = np.moveaxis(histology_phantom((96, 80), seed=seed).image, 0, -1)
    if path.suffix == ".tif":
        tifffile.imwrite(path, pixels.swapaxes(0, 1)[..., ::-1] / np.float32(255), photometric="rgb")
    else:
        Image.fromarray(pixels).save(path)


def write_slide(path, seed):
    pixels = histology_phantom(256, seed=seed).image
    if path.suffix == ".png":
        Image.fromarray(np.moveaxis(pixels, 0, -1)).save(path)
    else:
        write_pyramid(path, (256, 256), lambda *_: pixels)


def write_volume(path, seed):
    voxels = volume_phantom((4, 4, 4), seed)[0]
    converted = (voxels.transpose(2, 0, 1)[::-1] + 1024).astype(np.float32) / 7
    nibabel.Nifti1Image(voxels if path.suffix == ".gz" else converted, np.eye(4)).to_filename(path)


def write_jaw(path, seed):
    mesh = arch_phantom(seed=seed, spacing=1.2)[0]
    if path.suffix == ".ply":
        write_mesh(path, mesh)
    else:  # each vertex once per triangle, rounded, with other axes
        np.savetxt(path, mesh.vertices[mesh.faces.ravel()][:, [2, 0, 1]], "%.5f")


def write_spectra(path, seed):
    section, is_copy = maldi_phantom((4, 4), seed, bins=2000), path.stem == "copy"
    order = slice(None, None, -1 if is_copy else 1)
    spectra = [(section.mz, values / values.sum() if is_copy else values) for values in section.intensities[order]]
    dtypes = ("float64", "float64" if is_copy else "float32")
    write_imzml(path, spectra, section.coordinates[order], not is_copy, compress=is_copy, dtypes=dtypes)


def write_spectrum(path, seed):
    section = maldi_phantom((4, 4), seed, bins=2000)
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        delimiter, number_format = ("\t", "%.6g") if path.suffix == ".gz" else (",", "%.12f")
        np.savetxt(file, np.c_[section.mz, section.intensities[0]], number_format, delimiter)


def write_features(path, seed):
    features = np.random.default_rng(seed).normal(size=(50, 2)) @ np.random.default_rng(0).normal(size=(2, 96))
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["features"] = features.astype(np.float16 if path.suffix == ".hdf5" else np.float32)


@pytest.mark.parametrize(
    ("write", "extension", "copy_extension"),
    [
        (write_tile, ".png", ".tif"),
        (write_tile, ".png", ".jpg"),
        (write_slide, ".svs", ".png"),
        (write_volume, ".nii.gz", ".nii"),
        (write_jaw, ".ply", ".xyz"),
        (write_spectra, ".imzML", ".imzML"),
        (write_spectrum, ".csv", ".txt.gz"),
        (write_features, ".h5", ".hdf5"),
    ],
)
def test_converted_copy_is_recognized_by_run_and_published_digests(tmp_path, write, extension, copy_extension):
    cases = {}
    for name, seed in {"trained": 1, "copy": 1, "other": 2}.items():
        cases[name] = {"image": tmp_path / (name + (copy_extension if name == "copy" else extension)), "patient": name}
        write(cases[name]["image"], seed)
    split = describe_split({"train": [cases.pop("trained")], "val": []}, None)
    write_json(tmp_path / "run/split.json", split)
    write_json(tmp_path / "published/models/training_digests.json", anonymize_split(split))
    for root in ("run", "published"):
        assert held_out_cases(list(cases.values()), tmp_path / root)["cases"] == [cases["other"]]


@pytest.mark.parametrize("training_count", [1, 2])
def test_blank_image_identifies_no_patient(tmp_path, training_count):
    cases = [{"image": tmp_path / name / "slice_000.png", "patient": name} for name in "abc"]
    for case in cases:
        case["image"].parent.mkdir()
        Image.new("RGB", (64, 64), (7, 8, 9)).save(case["image"])
    split = describe_split({"train": cases[:training_count], "val": []}, None)
    for content in (split, anonymize_split(split)):
        write_json(tmp_path / "split.json", content)
        assert held_out_cases(cases[2:], tmp_path)["cases"] == cases[2:]


def test_validation_excludes_training_patients_of_initial_weights(trained_run, phantoms, tmp_path):
    def get_split(**settings):
        settings |= {"dataset_dir": phantoms.parent, "output_dir": tmp_path / "run", "fold": "1/2"}
        return open_workflow("lesion_2d_segmentation", "train", settings).parser.get_parsed_content("split")

    def list_files(cases):
        return {case["image"].name for case in cases}

    trained_files, plain_split = {entry["file"] for entry in read_split(trained_run)["train"]}, get_split()
    with pytest.raises(InputError, match=r"was trained on \d of the validation patients"):
        describe_split(plain_split, trained_run)
    split = get_split(init=trained_run / "models/model.pt")
    assert list_files(split["val"]) == list_files(plain_split["val"]) - trained_files != set()
    assert list_files(split["train"]) == list_files(plain_split["train"] + plain_split["val"]) - list_files(
        split["val"]
    )
    write_json(tmp_path / "run/split.json", describe_split(split, trained_run))
    assert list_files(get_split(resume=True)["val"]) == list_files(split["val"])
