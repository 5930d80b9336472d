import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from monai_ext.data import read_picture
from monai_ext.ops.stain.bejnordi import BejnordiFit, _compute_class_map, _describe_class, sample_nuclei
from monai_ext.ops.stain.class_formulas import align_class
from monai_ext.ops.stain.pixels import find_tissue_pixels
from monai_ext.phantoms import SYNTHETIC_LABS, SyntheticLab, histology_phantom
from monai_ext.transforms import BejnordiNormalize, KhanNormalize

parametrize_methods = pytest.mark.parametrize("method", [KhanNormalize, BejnordiNormalize])
SOURCE, REFERENCE = (histology_phantom(128, seed, lab, glass_fraction=0) for seed, lab in ((1, 2), (2, 1)))


def create_single_stain_tile(index):
    phantom = histology_phantom(96)
    intensity = 240 * np.exp(-phantom.stains[:, index, None, None] * phantom.concentrations[index])
    return intensity.astype(np.uint8), phantom.concentrations[index] > 0.4


@parametrize_methods
def test_reference_image_is_unchanged(method):
    assert np.abs(method(SOURCE.image)(SOURCE.image).astype(int) - SOURCE.image).max() <= 1


@parametrize_methods
def test_nuclei_and_stroma_get_their_colors_in_reference(method):
    result = method(REFERENCE.image)(SOURCE.image)
    for is_nucleus in (True, False):
        expected = np.median(REFERENCE.image[:, REFERENCE.nuclei == is_nucleus], axis=1)
        assert np.abs(np.median(SOURCE.image[:, SOURCE.nuclei == is_nucleus], axis=1) - expected).max() > 30
        np.testing.assert_allclose(np.median(result[:, SOURCE.nuclei == is_nucleus], axis=1), expected, atol=15)


def test_bejnordi_class_map_gives_gaussian_the_target_moments():
    def draw_class(mean, stds, angle):
        mixing = Rotation.from_euler("z", angle).as_matrix() * stds
        hsd = mixing @ np.random.default_rng(0).normal(size=(3, 20000)) + np.array(mean)[:, None]
        return hsd, BejnordiFit(None, *(np.array([field]) for field in _describe_class(hsd, np.ones(20000, bool))))

    hsd, source = draw_class((0, 0.4, 0.6), (0.2, 0.05, 0.1), -0.2)
    expected, target = draw_class((-0.2, 0.5, 0.9), (0.1, 0.04, 0.3), 0.4)
    actual = np.array(align_class(tuple(hsd), _compute_class_map(source, target, 0)))
    np.testing.assert_allclose(actual.mean(1), expected.mean(1), atol=0.005)
    np.testing.assert_allclose(np.cov(actual), np.cov(expected), atol=5e-4)


def test_bejnordi_ignores_sign_and_order_of_principal_axes():
    normalizer = BejnordiNormalize(REFERENCE.image)
    major, minor = normalizer.target["landmarks"].swapaxes(0, 1)
    rotated = normalizer.reference | {
        "angles": normalizer.target["angles"] + np.pi / 2,
        "landmarks": np.stack([minor, -major[:, ::-1]], 1),
    }
    assert np.abs(BejnordiNormalize(rotated)(SOURCE.image).astype(int) - normalizer(SOURCE.image)).max() <= 1


def test_nucleus_sample_excludes_fibers_and_specks():
    tile = np.tile(np.array([230, 160, 200], np.uint8)[:, None, None], (1, 64, 64))
    rows, columns = np.indices((64, 64))
    is_nucleus = np.hypot((rows - 16) / 8, (columns - 20) / 11) < 1
    tile[:, is_nucleus] = np.array([80, 50, 130])[:, None]
    tile[:, 40:45] = tile[:, 56:57, ::4] = np.array([81, 50, 130])[:, None, None]
    sample = sample_nuclei([tile], 150)
    assert set(sample[0]) == {80}
    assert sample.shape[1] > 0.7 * is_nucleus.sum()


@parametrize_methods
def test_tile_with_one_stain_does_not_get_the_other(method):
    hematoxylin, eosin = (
        np.percentile(np.subtract(*method(REFERENCE.image)(tile)[::2, stained].astype(int)), (5, 95))
        for tile, stained in map(create_single_stain_tile, (0, 1))
    )
    assert hematoxylin.max() < 0 < eosin.min()  # red minus blue


@parametrize_methods
@pytest.mark.parametrize("index", [0, 1])
def test_reference_with_one_stain_keeps_nuclei_visible(method, index):
    red = method(create_single_stain_tile(index)[0])(SOURCE.image)[0]
    assert np.median(red[SOURCE.nuclei]) < np.median(red[~SOURCE.nuclei]) - 20


def test_khan_does_not_amplify_noise_between_similar_stains():
    lab = SyntheticLab((0.55, 0.75, 0.37), (0.42, 0.8, 0.43))
    clean, noisy = (histology_phantom(96, lab=lab, noise=noise).image for noise in (0, 2))
    normalizer = KhanNormalize(histology_phantom(96, lab=SYNTHETIC_LABS[1]).image)
    source = normalizer.estimate(noisy)
    assert np.std(normalizer.apply(noisy, source).astype(int) - normalizer.apply(clean, source)) < 2 * 2


@parametrize_methods
def test_autograd_path_matches_numba(method):
    image = torch.from_numpy(SOURCE.image) / 255
    result = method()(image.clone().requires_grad_())
    assert result.requires_grad
    torch.testing.assert_close(result.detach(), method()(image), atol=1e-3, rtol=0)


@parametrize_methods
def test_real_labs_get_similar_median_colors(method, real_data):
    tiles = [read_picture(path)[:3] for path in real_data.glob("pathology/camelyon-centres/*.png")]
    before, after = (
        np.std([np.median(transform(tile)[:, find_tissue_pixels(tile)], axis=1) for tile in tiles], axis=0).mean()
        for transform in (np.asarray, method())
    )
    assert after < 0.5 * before
