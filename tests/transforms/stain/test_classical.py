import numpy as np
import pytest
import torch
from skimage.color import rgb2lab
from torchstain import normalizers

from monai_ext.data import open_slide, read_picture
from monai_ext.phantoms import SYNTHETIC_LABS, SyntheticLab, histology_phantom
from monai_ext.transforms import (
    BejnordiNormalize,
    KhanNormalize,
    MacenkoNormalize,
    ReinhardNormalize,
    VahadaneNormalize,
)

parametrize_methods = pytest.mark.parametrize(
    "method", [MacenkoNormalize, ReinhardNormalize, VahadaneNormalize, KhanNormalize, BejnordiNormalize]
)
parametrize_separating_methods = pytest.mark.parametrize("method", [MacenkoNormalize, VahadaneNormalize])
LABS = [histology_phantom(128, lab=lab) for lab in SYNTHETIC_LABS]


def compute_mean_error(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def create_single_stain_phantom(index, lab, noise):
    stain = (lab.haematoxylin, lab.eosin)[index]
    return histology_phantom(96, lab=SyntheticLab(stain, stain), noise=noise)


@parametrize_methods
def test_normalization_reduces_difference_between_labs(method):
    normalizer = method(LABS[0].image)
    before, after = (
        np.mean([compute_mean_error(transform(lab.image), LABS[0].image) for lab in LABS[1:]])
        for transform in (np.copy, normalizer)
    )
    assert after < {ReinhardNormalize: 0.4, KhanNormalize: 0.25}.get(method, 0.15) * before


@parametrize_methods
def test_tissue_has_expected_hues_and_background_is_unchanged(method):
    for phantom in LABS:
        result = method()(phantom.image)
        red, green, blue = np.median(result[:, phantom.nuclei], axis=1)
        assert blue > max(red, green) + 20
        assert red > green or method is ReinhardNormalize  # Reinhard maps some nuclei to pure blue
        red, green, blue = np.median(result[:, phantom.tissue & ~phantom.nuclei], axis=1)
        assert red > green + 30
        assert red > blue - 10
        is_background = phantom.concentrations.sum(0) == 0
        assert np.array_equal(result[:, is_background], phantom.image[:, is_background])


@parametrize_methods
@pytest.mark.parametrize("color", [(255, 255, 255), (0, 0, 0), (215, 215, 220), (40, 165, 135)])
def test_tile_without_tissue_is_unchanged(method, color):
    noise = np.random.default_rng(0).normal(0, 1.5, (3, 64, 64))
    tile = np.clip(np.reshape(color, (3, 1, 1)) + noise, 0, 255).astype(np.uint8)
    assert np.array_equal(method()(tile), tile)


@parametrize_methods
def test_single_pixel_is_unchanged_and_uniform_tile_stays_uniform(method):
    pink = np.array([220, 130, 190], np.uint8).reshape(3, 1, 1)
    assert np.array_equal(method()(pink), pink)
    result = method()(np.tile(pink / 255, (1, 32, 32)))
    assert np.ptp(result, axis=(1, 2)).max() < 1e-4
    assert result[0, 0, 0] > result[1, 0, 0] > 0.1


@parametrize_separating_methods
@pytest.mark.parametrize("noise", [0, 1.5])
@pytest.mark.parametrize("lab", SYNTHETIC_LABS)
def test_absent_stain_is_not_amplified(method, lab, noise):
    normalizer = method()
    for index in (0, 1):
        phantom = create_single_stain_phantom(index, lab, noise)
        density = -np.log((normalizer(phantom.image)[:, phantom.tissue] + 1.0) / 240)
        concentrations = np.linalg.lstsq(normalizer.target["stains"], density)[0]
        assert np.percentile(concentrations[1 - index], 99) < 0.25 * np.percentile(concentrations[index], 99)


def test_reinhard_output_matches_reference_moments():
    source, reference = (histology_phantom(96, seed, lab, glass_fraction=0).image for seed, lab in ((1, 2), (2, 0)))
    result, expected = (rgb2lab(x, channel_axis=0) for x in (ReinhardNormalize(reference)(source), reference))
    np.testing.assert_allclose(result.mean((1, 2)), expected.mean((1, 2)), atol=0.5)
    np.testing.assert_allclose(result.std((1, 2)), expected.std((1, 2)), atol=0.5)


def test_reinhard_output_matches_reference_correlations():
    source, reference = (histology_phantom(96, seed, lab, glass_fraction=0).image for seed, lab in ((1, 2), (2, 0)))
    result, expected = (rgb2lab(x, channel_axis=0) for x in (ReinhardNormalize(reference)(source), reference))
    np.testing.assert_allclose(*(np.corrcoef(x.reshape(3, -1))[0] for x in (result, expected)), atol=0.05)


def test_reinhard_keeps_light_tissue_of_an_eosin_rich_slide_pink(real_data):
    with open_slide(real_data / "pathology/slides/tcga-cr-7395-01a-01-ts1.svs") as slide:
        tile = slide.read((1200, 1500), (512, 512))
    lightness, green_red, blue_yellow = rgb2lab(ReinhardNormalize()(tile), channel_axis=0)
    is_light_tissue = (lightness > 70) & (lightness < 85)
    hues = np.degrees(np.arctan2(blue_yellow, green_red))[is_light_tissue]
    assert -50 < np.median(hues) < 0  # 0 is magenta, and -90 is blue


def test_macenko_matches_torchstain_on_real_tiles(real_data):
    directory = real_data / "pathology"
    paths = sorted([*directory.glob("camelyon-centres/*"), *directory.glob("monuseg-tcga-nc/*")])
    tiles = [torch.from_numpy(read_picture(path)[:, :256, :256].copy()) for path in paths]
    peer = normalizers.MacenkoNormalizer(backend="torch")
    for reference in (None, tiles[0]):
        if reference is not None:
            peer.fit(reference)
        normalizer = MacenkoNormalize(reference)
        errors = [
            compute_mean_error(normalizer(tile).permute(1, 2, 0), peer.normalize(tile, stains=False)[0])
            for tile in tiles
        ]
        assert np.median(errors) < 2
        assert max(errors) < 5


@parametrize_methods
def test_real_background_is_unchanged(method, real_data):
    for path in (real_data / "pathology/awkward-tiles").iterdir():
        tile = read_picture(path)
        result = method()(tile)
        is_background = (tile[:3].min(0) > 215) & (np.ptp(tile[:3], axis=0) < 8)
        assert compute_mean_error(result[:, is_background], tile[:, is_background]) < 0.2, path
        if path.name.startswith(("no-tissue", "almost-white")):
            assert np.array_equal(result, tile), path


@pytest.mark.parametrize("method", [ReinhardNormalize, VahadaneNormalize, KhanNormalize, BejnordiNormalize])
def test_default_reference_matches_source_region(method, real_data):
    fitted = method(real_data / "pathology/camelyon-centres/centre_4_patient_097_node_3.jpeg")
    for name, values in method().target.items():
        np.testing.assert_allclose(values, fitted.target[name], rtol=0.02)
