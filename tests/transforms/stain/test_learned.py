import json

import numpy as np
import pytest
import torch

from monai_ext.data import InputError, read_picture
from monai_ext.metrics import find_stain_regions, nmi_spread, score_normalization
from monai_ext.networks import DCGMM, StainGAN, TissueClassifier
from monai_ext.phantoms import SYNTHETIC_LABS, histology_phantom
from monai_ext.transforms import DCGMMNormalize, GANNormalize, VAENormalize
from monai_ext.transforms.stain import learned

parametrize_methods = pytest.mark.parametrize("method", [DCGMMNormalize, GANNormalize, VAENormalize])


def compute_error(first, second):
    return np.abs(first.astype(int) - second)


def create_single_stain_tile(index):
    phantom = histology_phantom(128)
    intensity = 240 * np.exp(-phantom.stains[:, index, None, None] * phantom.concentrations[index])
    return intensity.astype(np.uint8), phantom.concentrations[index] > 0.4


@parametrize_methods
@pytest.mark.parametrize("lab", [1, 3, 4])
def test_output_matches_same_tissue_from_reference_lab(method, lab):
    normalize = method(histology_phantom(192, seed=1, lab=0).image)
    source, expected = (histology_phantom(192, seed=2, lab=index).image for index in (lab, 0))
    assert compute_error(normalize(source), expected).mean() < 0.4 * compute_error(source, expected).mean()


@parametrize_methods
def test_reference_image_is_unchanged(method):
    image = histology_phantom(96).image
    assert compute_error(method(image)(image), image).max() <= 1


@parametrize_methods
@pytest.mark.parametrize("lab", range(len(SYNTHETIC_LABS)))
def test_default_weights_give_expected_hues_and_preserve_background(method, lab):
    phantom = histology_phantom(128, lab=lab)
    result = method()(phantom.image)
    red, green, blue = np.median(result[:, phantom.nuclei], axis=1)
    assert blue > red > green
    stroma = np.median(result[:, phantom.tissue & ~phantom.nuclei], axis=1)
    assert stroma[0] > stroma[1] + 30
    assert stroma[0] / stroma[2] > red / blue + 0.15
    assert compute_error(result, phantom.image)[:, phantom.concentrations.sum(0) < 0.01].max() <= 1


@parametrize_methods
@pytest.mark.parametrize("color", [(255, 255, 255), (0, 0, 0), (200, 120, 190), (60, 40, 130)])
@pytest.mark.parametrize("size", [1, 40])
def test_uniform_tile_stays_uniform_and_finite(method, color, size):
    tile = (torch.tensor(color) / 255).view(3, 1, 1).expand(3, size, size)
    result = method()(tile)
    assert (result - result.mean((1, 2), keepdim=True)).abs().max() < 0.08
    assert torch.equal(result, tile) or (size > 1 and len(set(color)) > 1)


@parametrize_methods
def test_eosin_only_tile_gets_no_nucleus_color(method):
    tile, stained = create_single_stain_tile(1)
    reference = histology_phantom(128, seed=1, lab=1)
    result = method(reference.image)(tile)
    nucleus, stroma = (np.median(reference.image[0][mask]) for mask in (reference.nuclei, ~reference.nuclei))
    assert np.percentile(result[0][stained], 1) > (nucleus + stroma) / 2


@parametrize_methods
def test_hematoxylin_only_tile_stays_blue_purple(method):
    tile, stained = create_single_stain_tile(0)
    red, green, blue = np.median(method()(tile)[:, stained], axis=1)
    assert blue > red > green


def test_nearly_absent_class_is_not_mapped():
    normalize = DCGMMNormalize()
    source = {name: value.copy() for name, value in normalize.target.items()}
    source["covariances"][0] /= 4
    pixels, in_first_class = torch.rand(1, 3, 5, 5), torch.eye(4)[0].view(1, 4, 1, 1).expand(1, 4, 5, 5)
    std_ratios = []
    for fraction in (0.2, 0.002):
        source["shares"][0] = fraction
        result = normalize.recolouring(source, pixels.device)(pixels, in_first_class)
        std_ratios.append(float(result[0, 0].std() / pixels[0, 0].std()))
    assert std_ratios == pytest.approx([2, 1], abs=1e-3)


@parametrize_methods
def test_blank_tile_does_not_affect_batch(method):
    normalize, image = method(), histology_phantom(64).image
    result = normalize(np.stack([np.full_like(image, 255), image]))
    assert (result[0] == 255).all()
    np.testing.assert_array_equal(result[1], normalize(image))


@parametrize_methods
def test_json_reference_with_estimate_and_apply_matches_call(method):
    normalize, image = method(histology_phantom(64, lab=2).image), histology_phantom(64, seed=1).image
    restored = method(json.loads(json.dumps(normalize.reference)))
    np.testing.assert_array_equal(restored.apply(image, restored.estimate(image)), normalize(image))


@parametrize_methods
def test_block_size_does_not_change_output(method, monkeypatch):
    image = histology_phantom((150, 131), lab=1).image
    whole = method()(image)
    monkeypatch.setattr(learned, "BLOCK_SIZE", 64)
    assert compute_error(method()(image), whole).max() <= 1


@pytest.mark.parametrize(
    "method, model, options",
    [
        (DCGMMNormalize, DCGMM, {"space": "hsd"}),
        (GANNormalize, StainGAN, {"conv_auxiliary": True, "keep_residual": False}),
    ],
)
def test_paper_options_change_tissue_and_preserve_background(method, model, options):
    network = model(TissueClassifier(ordered=False), tissue_only=False, **options)
    phantom = histology_phantom((64, 500), lab=3)
    result = method(histology_phantom(64).image, network)(phantom.image)
    assert compute_error(result, phantom.image)[:, phantom.nuclei].mean() > 10
    assert compute_error(result, phantom.image)[:, phantom.concentrations.sum(0) < 0.01].max() <= 1
    assert network.training  # the caller's network is not modified


def test_mismatched_or_missing_weights_are_rejected(tmp_path):
    torch.save(StainGAN().state_dict(), tmp_path / "gan.pt")
    with pytest.raises(InputError, match=r"gan\.pt: cannot be read as the weights of this DCGMM"):
        DCGMMNormalize(weights=tmp_path / "gan.pt")
    with pytest.raises(InputError, match="has no template"):
        DCGMMNormalize(network=DCGMM())


@parametrize_methods
def test_autocast_does_not_change_output(method):
    normalizer, tile = method(), histology_phantom(48, lab=1).image
    with torch.autocast("cpu"):
        actual = normalizer(tile), normalizer.apply(tile, normalizer.estimate(tile))
    assert all(np.array_equal(result, normalizer(tile)) for result in actual)


@parametrize_methods
def test_construction_preserves_random_state(method):
    state = torch.get_rng_state()
    method()
    assert torch.equal(torch.get_rng_state(), state)


@parametrize_methods
def test_real_background_is_unchanged(method, real_data):
    normalize = method()
    for path in sorted((real_data / "pathology/awkward-tiles").iterdir()):
        tile = read_picture(path)[:3]
        change = compute_error(normalize(tile), tile)
        assert change[:, tile.min(0) > 225].mean() < 0.5, path.name
        assert not (path.name.startswith("no-tissue") and change.any()), path.name


@pytest.fixture(scope="module")
def tcga_tiles(real_data):
    """A tile of each of ten labs, with its regions."""
    tiles = [read_picture(path)[:, :488, :488] for path in sorted(real_data.glob("pathology/monuseg-tcga-nc/*"))]
    return [(tile, find_stain_regions(tile)) for tile in tiles]


@pytest.mark.parametrize("method, fraction", [(DCGMMNormalize, 0.3), (GANNormalize, 0.5), (VAENormalize, 0.5)])
def test_real_labs_have_lower_nmi_variation_and_high_ssim(method, fraction, real_data, tcga_tiles):
    normalize = method(real_data / "pathology/camelyon-centres/Uni_1.png")
    before, after = [], []
    for tile, regions in tcga_tiles:
        before.append(score_normalization(tile, tile, regions))
        after.append(score_normalization(tile, normalize(tile), regions))
    sd_before, sd_after = (nmi_spread([row["nmi_haematoxylin"] for row in rows])["sd"] for rows in (before, after))
    assert sd_after < fraction * sd_before
    assert np.mean([row["ssim"] for row in after]) > 0.88


@parametrize_methods
@pytest.mark.gpu
def test_cuda_matches_cpu(method):
    image = torch.from_numpy(histology_phantom(96, lab=1).image)
    assert compute_error(method()(image.cuda()).cpu().numpy(), method()(image).numpy()).max() <= 2


def test_dcgmm_preserves_structure_of_real_tiles(real_data):
    directory = real_data / "pathology"
    tiles = [read_picture(path)[:, :192, :192] for path in sorted(directory.glob("monuseg-tcga-nc/*"))]
    normalize = DCGMMNormalize(directory / "camelyon-centres/Uni_1.png")
    without_detail = DCGMMNormalize(normalize.reference | {"detail": 0})
    ssim, ssim_without_detail = (
        np.mean([score_normalization(tile, transform(tile), {})["ssim"] for tile in tiles])
        for transform in (normalize, without_detail)
    )
    assert ssim > max(0.94, ssim_without_detail + 0.025)
