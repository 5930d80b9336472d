import json
import shutil

import numpy as np
import openslide
import pytest
import torch
from monai.data import PatchWSIDataset

from monai_ext.data import InputError, read_slide_features, write_pyramid
from monai_ext.inferers import SlideEmbedder, embed_slides
from monai_ext.phantoms import histology_phantom
from tests.feature_files import h5py

ENCODER = {"name": "test_resnet", "pretrained": False, "input_size": 32}


def write_slide(path, seed=0, mpp=(0.25, 0.25)):
    """Tissue fills the rows 256 to 512 and the columns 512 to 768."""
    pixels = np.full((3, 600, 1100), 245, np.uint8)
    pixels[:, 256:512, 512:768] = histology_phantom(256, seed, glass_fraction=0).image
    write_pyramid(path, (600, 1100), lambda at, size: pixels[:, at[0] :, at[1] :][:, : size[0], : size[1]], mpp)
    return path


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("slides") / "TCGA-01.ab12.tif")


@pytest.fixture(scope="module")
def embedder():
    return SlideEmbedder(ENCODER, patch_size=64, model_mpp=0.25, batch_size=5)


def test_features_match_monai_patch_dataset(slide, embedder, tmp_path):
    assert embed_slides(embedder, slide.parent, tmp_path) == [tmp_path / "TCGA-01.ab12.h5"]
    with h5py.File(tmp_path / "TCGA-01.ab12.h5") as file:
        features, coords = file["features"][:], file["coords"][:]
    assert sorted(map(tuple, coords)) == [(x, y) for x in range(512, 768, 64) for y in range(256, 512, 64)]
    samples = [{"image": str(slide), "location": (y, x)} for x, y in coords.tolist()]
    dataset = PatchWSIDataset(samples, 64, 0, center_location=False, include_label=False, reader="openslide")
    expected = embedder.encoder(torch.stack([dataset[index]["image"].as_tensor() for index in range(len(coords))]))
    np.testing.assert_allclose(features, expected.detach(), atol=1e-4)
    np.testing.assert_array_equal(embedder(slide).features, features)


@pytest.mark.parametrize("model_mpp", [0.25, 0.5, 1.0, 0.8])
def test_clam_and_trident_attributes_describe_the_same_region(model_mpp, slide, embedder, tmp_path):
    SlideEmbedder(embedder.encoder, 40, model_mpp).write(slide, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        attributes, step = dict(file["coords"].attrs), np.diff(np.unique(file["coords"][:, 0])).min()
        assert file["features"].attrs["encoder"] == "test_resnet"
    clam_factor = openslide.OpenSlide(slide).level_downsamples[attributes["patch_level"]]
    trident_factor = attributes["level0_magnification"] / attributes["target_magnification"]
    sizes = [step, attributes["patch_size_level0"], *attributes["patch_size"] * np.array([clam_factor, trident_factor])]
    assert sizes == pytest.approx([40 * model_mpp / 0.25] * 4, rel=0.01)
    assert (attributes["level0_magnification"], attributes["level0_width"]) == (40, 1100)
    assert str(tmp_path.parent).encode() not in (tmp_path / "a.h5").read_bytes()


def test_resume_keeps_only_matching_results(slide, embedder, tmp_path):
    (output,) = embed_slides(embedder, slide, tmp_path / "out")
    content, copy = output.read_bytes(), shutil.copy(slide, tmp_path)
    with pytest.raises(InputError, match="exists already"):
        embed_slides(embedder, slide, output.parent)
    assert embed_slides(embedder, copy, output.parent, resume=True) == []
    for message, other_embedder in {
        "mpp is 0.25, expected 0.5": SlideEmbedder(embedder.encoder, 64, 0.5),
        "patch_size is 64, expected 32": SlideEmbedder(embedder.encoder, 32, 0.25),
        "min_tissue is 0.1, expected 0": SlideEmbedder(embedder.encoder, 64, 0.25, 0),
        "fingerprint": SlideEmbedder(ENCODER | {"std": [1, 1, 1]}, 64, 0.25),
    }.items():
        with pytest.raises(InputError, match=message):
            embed_slides(other_embedder, slide, output.parent, resume=True)
    with pytest.raises(InputError, match="comes from another slide"):
        embed_slides(embedder, write_slide(tmp_path / slide.name, seed=1), output.parent, resume=True)
    assert output.read_bytes() == content


def test_interrupted_slide_leaves_no_file(slide, embedder, tmp_path):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with embedder.encoder.register_forward_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        embed_slides(embedder, slide, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_command_reports_invalid_slides_and_embeds_the_others(slide, command, tmp_path):
    write_pyramid(tmp_path / "blank.tif", (300, 300), lambda _, size: np.full((3, *size), 245, np.uint8), (0.5, 0.5))
    write_slide(tmp_path / "unscaled.tif", mpp=None)
    arguments = "embed", slide, ".", "-o", "out", "--encoder", json.dumps(ENCODER), "--set", "input_size=64"
    message = command(*arguments, code=1)
    assert "blank.tif: no H&E tissue" in message
    assert "unscaled.tif: file has no resolution" in message
    assert "blank.tif" in command(*arguments, "--resume", "--set", "mpp=0.25", code=1)
    stated, unscaled = map(read_slide_features, sorted((tmp_path / "out").glob("*.h5")))
    assert stated.footprint == 128
    np.testing.assert_array_equal(stated.features, unscaled.features)
