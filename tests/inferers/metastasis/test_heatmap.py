import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageDraw

from monai_ext.bundle import load_network
from monai_ext.data import InputError
from monai_ext.inferers import PatchProbabilityInferer, SlideAnalysis, SlideHeatmapInferer
from monai_ext.inferers.metastasis.heatmap import _compute_tissue_windows
from monai_ext.ops import select_features
from monai_ext.phantoms import slide_phantom
from tests.released.releases import RELEASES
from tests.slide_files import write_slide

BUNDLE = "lymph_node_metastasis_wsi"
PIXELS = np.pad(slide_phantom((250, 330), [(120, 200, 70, 90)]), [(0, 0), (0, 0), (0, 200)], constant_values=240)


@pytest.fixture(scope="module")
def shipped_network():
    return load_network(BUNDLE)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A small `OrientedPatchNet` that was trained on phantoms."""
    RELEASES[0].extract_archives(directory := tmp_path_factory.mktemp("released"), f"runs_{BUNDLE}")
    return load_network(directory / "runs" / BUNDLE)


@torch.no_grad()
def test_heatmap_equals_patchwise_inference(tmp_path, network):
    heatmap = SlideHeatmapInferer(0.97, features=5, block=5)(write_slide(tmp_path / "a.tif", PIXELS), network)
    padded = torch.from_numpy(np.pad(PIXELS, [(0, 0), (40, 60), (40, 60)], constant_values=255))
    patches = [padded[:, y : y + 96, x : x + 96] for y, x in 16 * np.argwhere(heatmap.tissue)]
    logits, low, _ = network.describe(torch.stack(patches))
    expected = logits.softmax(1)[:, 1].numpy()
    assert np.ptp(expected) > 0.2
    np.testing.assert_allclose(heatmap.tumor[heatmap.tissue], expected, atol=1e-4)
    channels = select_features(low.T.half().numpy(), heatmap.tumor[heatmap.tissue], 5)
    np.testing.assert_allclose(heatmap.low[0], low.T[channels[0]], atol=5e-3, rtol=1e-2)
    assert heatmap.tumor.shape == (16, 34)
    assert heatmap.tissue[2:13, 2:18].all()
    assert not heatmap.tissue[:, 21:].any()
    assert not heatmap.tumor[:, 21:].any()


@torch.no_grad()
def test_shipped_network_heatmap_is_seamless(tmp_path, shipped_network):
    heatmap = SlideHeatmapInferer(0.97, block=8)(write_slide(tmp_path / "a.tif", PIXELS), shipped_network)
    size = shipped_network.patch_size
    padded = torch.from_numpy(np.pad(PIXELS, [(0, 0), *[(size // 2 - 8, size)] * 2], constant_values=255))
    patches = torch.stack([padded[:, 128 : 128 + size, x : x + size] for x in range(48, 288, 16)])
    np.testing.assert_allclose(heatmap.tumor[8, 3:18], shipped_network(patches).softmax(1)[:, 1], atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_windows_cover_tissue_once_and_skip_background(seed):
    tissue, (y, x), counts = np.zeros((150, 300), bool), np.ogrid[:150, :300], np.zeros((150, 300), int)
    for row, column, radius in np.random.default_rng(seed).uniform((0, 0, 1), (150, 300, 30), (8, 3)):
        tissue |= np.hypot(y - row, x - column) < radius
    for window in _compute_tissue_windows(tissue, 128, 13):
        counts[window] += 1
    assert (counts[tissue] == 1).all()
    assert counts.sum() < 1.7 * tissue.sum()


@torch.no_grad()
def test_oriented_network_heatmap_is_rotation_equivariant(tmp_path, network):
    pixels = PIXELS[:, :240, :352]
    original, rotated = (
        SlideHeatmapInferer(0.97)(
            write_slide(tmp_path / f"{rotation_count}.tif", np.rot90(pixels, rotation_count, (1, 2))), network
        )
        for rotation_count in (0, 1)
    )
    assert np.array_equal(np.rot90(original.tissue), rotated.tissue)
    np.testing.assert_allclose(np.rot90(original.tumor), rotated.tumor, atol=1e-4)


def test_heatmap_is_independent_of_scan_resolution(tmp_path, network):
    finer = np.stack([Image.fromarray(channel).resize((1590, 750), Image.Resampling.LANCZOS) for channel in PIXELS])
    first = SlideHeatmapInferer(0.97)(write_slide(tmp_path / "a.tif", PIXELS), network)
    tifffile.imwrite(tmp_path / "b.tif", np.moveaxis(finer, 0, -1), tile=(256, 256))
    second = SlideHeatmapInferer(0.97)(tmp_path / "b.tif", network, 0.97 / 3)
    assert second.step == pytest.approx([48, 48])
    assert np.abs(first.tumor - second.tumor)[first.tissue & second.tissue].mean() < 0.05


@pytest.mark.parametrize("ink", [(20, 110, 70), (30, 50, 170), (15, 15, 15)])
def test_ink_and_transparency_are_not_tissue(tmp_path, network, ink):
    image = Image.fromarray(np.moveaxis(PIXELS, 0, -1)).convert("RGBA")
    ImageDraw.Draw(image).rectangle((360, 0, 440, 250), ink)
    ImageDraw.Draw(image).rectangle((460, 0, 530, 250), (120, 40, 130, 0))
    image.save(tmp_path / "a.png")
    heatmap = SlideHeatmapInferer(0.97)(tmp_path / "a.png", network, 0.97)
    assert heatmap.tissue[:, :21].any()
    assert not heatmap.tissue[:, 21:].any()


def test_slide_without_tissue_has_no_class(tmp_path, network):
    heatmap = SlideHeatmapInferer(0.97, 5)(write_slide(tmp_path / "a.tif", PIXELS[:, :, 330:]), network)
    findings = SlideAnalysis(crf={})({"heatmap": heatmap})["findings"]["with_crf"]
    assert (findings.slide_class, findings.rejection) == (None, "no H&E tissue detected")


def test_oversized_grid_is_rejected(tmp_path, network, monkeypatch):
    monkeypatch.setattr("monai_ext.inferers.metastasis.heatmap.MAX_CELLS", 100)
    with pytest.raises(InputError, match="check mpp"):
        SlideHeatmapInferer(0.97)(write_slide(tmp_path / "a.tif", PIXELS), network)


@torch.no_grad()
def test_patches_are_cropped_padded_or_windowed(network):
    infer, tile = PatchProbabilityInferer(), torch.from_numpy(PIXELS[None, :, 20:, 60:])
    torch.testing.assert_close(infer(tile[..., :100, :100], network), network(tile[..., 2:98, 2:98]).softmax(1))
    mirrored = torch.from_numpy(np.pad(tile[..., :64, :64], [(0, 0), (0, 0), (16, 16), (16, 16)], "symmetric"))
    torch.testing.assert_close(infer(tile[..., :64, :64], network), network(mirrored).softmax(1))
    windows = torch.cat([network(tile[..., :96, x : x + 96]).softmax(1)[:, 1] for x in range(0, 96, 16)])
    assert infer(tile[..., :96, :176], network)[0, 1].item() == pytest.approx(windows.sort().values[4].item(), abs=1e-5)


@torch.no_grad()
def test_orientation_averaging_is_transpose_invariant(shipped_network):
    patch = torch.from_numpy(PIXELS[None, :, 40:136, 100:196])
    for orientations in (True, False):
        original, rotated = (PatchProbabilityInferer(orientations)(view, shipped_network) for view in (patch, patch.mT))
        assert torch.allclose(original, rotated, atol=1e-5) == orientations
