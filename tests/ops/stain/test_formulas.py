import colorsys
import subprocess
import sys

import numpy as np
import pytest
import torch
from skimage.color import rgb2lab

from monai_ext.ops.stain import formulas
from monai_ext.ops.stain.mapping import map_pixels
from monai_ext.ops.stain.pixels import find_tissue_pixels
from monai_ext.ops.stain.samples import sample_tissue
from monai_ext.phantoms import histology_phantom

MATRIX = np.array([[0.9, 0.1, 0, 0.02], [0.1, 1.1, -0.1, -0.03], [0, 0.2, 0.8, 0]])
LEVELS = torch.tensor([0, 1, 2, 9, 11, 40, 90, 128, 170, 200, 230, 254, 255], dtype=torch.uint8)
CUBE = torch.cartesian_prod(LEVELS, LEVELS, LEVELS).T


@pytest.mark.parametrize(
    ("formula", "parameters"),
    [(formulas.map_density, MATRIX), (formulas.map_lab_roots, MATRIX), (formulas.shift_hsl, np.array([0.1, -0.2]))],
)
def test_numba_matches_torch_on_color_cube(formula, parameters):
    with_torch = map_pixels(formula, (CUBE / 255).requires_grad_(), parameters)
    assert with_torch.requires_grad
    assert (map_pixels(formula, CUBE / 255, parameters) - with_torch).abs().max() < 5e-4
    assert (map_pixels(formula, CUBE, parameters) - with_torch * 255).abs().max() < 0.6


def test_lab_roots_match_scikit_image():
    roots = map_pixels(formulas.convert_rgb_to_lab_roots, CUBE / 255, np.zeros(1)).numpy()
    lab = formulas.ROOTS_TO_LAB[:3, :3] @ roots + formulas.ROOTS_TO_LAB[:3, 3:]
    np.testing.assert_allclose(lab.T, rgb2lab(CUBE.T.numpy()), atol=0.02)


@pytest.mark.parametrize("formula", [formulas.map_density, formulas.map_lab_roots])
def test_identity_map_preserves_levels(formula):
    assert torch.equal(map_pixels(formula, CUBE, np.eye(4)[:3]), CUBE)


@pytest.mark.parametrize("shifts", [(0.2, -0.1), (-0.25, 0.25)])
def test_hsl_shift_matches_colorsys(shifts):
    colors = CUBE[:, CUBE.amax(0) > CUBE.amin(0)] / 255
    hls = np.array([colorsys.rgb_to_hls(*color) for color in colors.T.tolist()])
    expected = [colorsys.hls_to_rgb(*color) for color in np.clip(hls + np.array([0, *shifts]), 0, 1)]
    np.testing.assert_allclose(map_pixels(formulas.shift_hsl, colors, np.array(shifts)).T, expected, atol=1e-3)


def test_sample_of_sparse_tile_contains_all_tissue_pixels():
    tile = torch.from_numpy(histology_phantom(128, glass_fraction=0.9).image)
    expected = tile[:, find_tissue_pixels(tile)]
    assert sorted(sample_tissue([tile]).T.tolist()) == sorted(expected.T.tolist())


def test_sample_is_proportional_to_tile_area():
    pink, purple = (torch.tensor(c, dtype=torch.uint8).view(3, 1, 1) for c in ([220, 130, 190], [90, 60, 150]))
    sample = sample_tissue([pink.expand(3, 300, 256), purple.expand(3, 100, 256)], 1000)
    assert (sample[0] == 90).mean() == pytest.approx(0.25, abs=0.01)


def test_new_process_loads_cached_kernel():
    map_pixels(formulas.map_density, CUBE, MATRIX)
    code = (
        "import numpy, torch; from monai_ext.ops.stain import formulas, kernels, mapping\n"
        "mapping.map_pixels(formulas.map_density, torch.zeros(3, 9, dtype=torch.uint8), numpy.eye(4)[:3])\n"
        "print(len(kernels.compile_pixel_loop(formulas.map_density).stats.cache_hits))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "1"
