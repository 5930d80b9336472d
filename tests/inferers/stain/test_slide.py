import numpy as np
import pytest
import torch

from monai_ext.data import InputError, open_slide, write_pyramid
from monai_ext.inferers import make_normalizer, normalize_slide
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import MacenkoNormalize

PHANTOM = histology_phantom((160, 1200), lab=1, glass_fraction=0.3)


class BlurringNormalizer(MacenkoNormalize):
    margin = 4

    def transfer(self, tile, source):
        return torch.nn.functional.avg_pool2d(super().transfer(tile, source) / 255, 9, 1, 4)


def write_slide(path, image):
    def read_block(location, size):
        return image[:, location[0] :, location[1] :][:, : size[0], : size[1]]

    write_pyramid(path, image.shape[1:], read_block, (0.5, 0.5), quality=None)
    return path


@pytest.mark.parametrize(
    "method", ["macenko", "reinhard", "vahadane", "khan", "bejnordi", "dcgmm", "gan", "vae", "blurring"]
)
@pytest.mark.parametrize("image", [PHANTOM.image, PHANTOM.image.transpose(0, 2, 1)], ids=["wide", "tall"])
def test_blockwise_output_matches_whole_image(tmp_path, method, image):
    normalizer = BlurringNormalizer() if method == "blurring" else make_normalizer(method)
    source = normalize_slide(normalizer, write_slide(tmp_path / "in.tif", image), tmp_path / "out.tif", quality=None)
    with open_slide(tmp_path / "out.tif") as slide:
        assert slide.mpp == (0.5, 0.5)
        result = slide.read((0, 0), slide.shape)
    assert np.abs(result.astype(int) - normalizer.apply(image, source)).max() <= 1
    assert np.abs(result.astype(int) - normalizer(image)).mean() < 1.5


def test_slide_without_tissue_is_unchanged(tmp_path):
    background = np.full((3, 100, 300), 238, np.uint8)
    assert (
        normalize_slide(MacenkoNormalize(), write_slide(tmp_path / "in.tif", background), tmp_path / "out.tif") is None
    )
    with open_slide(tmp_path / "out.tif") as slide:
        assert np.array_equal(slide.read((0, 0), slide.shape), background)


def test_input_slide_is_not_overwritten(tmp_path):
    path = write_slide(tmp_path / "in.tif", PHANTOM.image)
    with pytest.raises(InputError, match="exists already"):
        normalize_slide(MacenkoNormalize(), path, path)


def test_real_slide_matches_reference_stains(real_data, tmp_path):
    normalizer = MacenkoNormalize()
    normalize_slide(normalizer, real_data / "pathology/slides/cmu-1-small-region.svs", tmp_path / "out.tif", None)
    with open_slide(tmp_path / "out.tif") as slide:
        assert (slide.shape, slide.mpp) == ((2967, 2220), (0.499, 0.499))
        actual = normalizer.estimate(slide.read((0, 0), slide.shape))
    np.testing.assert_allclose(actual["stains"], normalizer.target["stains"], atol=0.08)
    np.testing.assert_allclose(
        actual["max_concentrations"], normalizer.target["max_concentrations"], rtol=0.3
    )  # the original is twice as dark
