import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from monai_ext.data import InputError
from monai_ext.ops import GaussianKernel, dense_crf
from monai_ext.transforms import SlideCRF, SlideCRFd, SlideCRFSettings, ValidationGrid, search_slide_crf

STRONG_SMOOTHING = SlideCRFSettings(sigma=4, smoothness_weight=30)


def create_grid(seed=0):
    """Return a round node with one lesion. Five channels of each descriptor correlate with it; the rest are noise."""
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[:40, :48]
    tissue, label = np.hypot(y - 20, x - 24) < 19, np.hypot(y - 16, x - 20) < 8
    low, high = rng.normal(size=(2, 24, 40, 48))
    low[3:8] += 4 * label
    high[11:16] -= 4 * label
    tumor = expit(2.4 * label - 1.2 + rng.normal(size=label.shape))
    return ValidationGrid(np.where(tissue, tumor, np.nan), tissue, low, high, label)


def count_errors(tumor, grid):
    return ((tumor > 0.5) != grid.truth).sum()


@pytest.mark.parametrize("solver", ["standard", "proximal"])
def test_corrects_labels_and_marks_background_void(solver):
    grid = create_grid()
    classes = SlideCRF({"solver": solver}).classes(*grid[:4])
    assert count_errors(classes[1], grid) < 0.05 * count_errors(grid.tumor, grid)
    assert classes.dtype == np.float32
    np.testing.assert_allclose(classes.sum(0), 1, atol=1e-6)
    np.testing.assert_array_equal(classes[2], ~grid.tissue)


def test_matches_equation_3_11_on_informative_channels():
    grid = create_grid()
    settings = SlideCRFSettings(
        sigma=1.5, smoothness_weight=0.5, low_weight=1, high_weight=2, low_sigma=0.7, high_sigma=1.4, confident=1
    )

    def standardize_maps(maps):
        sides = [maps[:, grid.tissue & side] for side in (grid.tumor > 0.5, grid.tumor <= 0.5)]
        variance = (sides[0].var(1) + sides[1].var(1)) / 2 + (sides[0].mean(1) - sides[1].mean(1)) ** 2 / 4
        return maps / np.sqrt(variance)[:, None, None]

    low, high = standardize_maps(grid.low[3:8]), standardize_maps(grid.high[11:16])
    kernels = [GaussianKernel(0.5, 1.5), GaussianKernel(1, 1.5, low, 0.7), GaussianKernel(2, 1.5, high, 1.4)]
    expected = dense_crf(np.stack([1 - grid.tumor, grid.tumor]), kernels, mask=grid.tissue)[1]
    np.testing.assert_allclose(SlideCRF(settings)(*grid[:4]), np.nan_to_num(expected), atol=0.01)


def test_tissue_only_descriptors_match_full_grids():
    tumor, tissue, low, high, _ = create_grid()
    low, high = low.astype(np.float16), high.astype(np.float16)
    expected = SlideCRF()(tumor, tissue, low, high)
    np.testing.assert_array_equal(SlideCRF()(tumor, tissue, low[:, tissue], high[:, tissue]), expected)
    without = SlideCRFd("tumor", low_key=None)({"tumor": tumor, "tissue": tissue, "high": high})["tumor"]
    np.testing.assert_array_equal(without, SlideCRF({"low_weight": 0})(tumor, tissue, low, high))


@pytest.mark.parametrize("lesion", ["round", "thin", "low-confidence border", "low-confidence surroundings"])
def test_confident_micrometastasis_is_preserved_under_strong_smoothing(lesion):
    tumor, expected = np.full((40, 40), 0.02, np.float32), np.zeros((40, 40), bool)
    if lesion == "thin":
        expected[range(10, 15), range(10, 15)] = True
    else:
        expected[10:17, 10:17] = True
    tumor[8:19, 8:19] = 0.55 if "surroundings" in lesion else 0.02
    tumor[expected] = 0.6 if "border" in lesion else 0.9
    tumor[11:16, 11:16][expected[11:16, 11:16]] = 0.9
    tumor[30, 30], tumor[28:33, 5:10] = 0.99, 0.7  # an isolated cell, and a low-confidence region
    tissue = np.ones((40, 40))
    assert SlideCRF(replace(STRONG_SMOOTHING, protected_um=1000))(tumor, tissue).max() < 0.5
    refined = SlideCRF(STRONG_SMOOTHING)(tumor, tissue)
    assert (refined[expected] >= tumor[expected]).all()
    np.testing.assert_array_equal(refined > 0.5, expected)


def test_long_lesion_may_shrink_but_is_preserved():
    tumor = np.full((70, 60), 0.02, np.float32)
    tumor[10:40, 10:50] = tumor[60, 10:50] = 0.95  # a rectangle and a line, each 1.3 mm long
    tumor[40:46, 30] = 0.6  # a protrusion of the rectangle
    refined = SlideCRF()(tumor, np.ones((70, 60))), SlideCRF(STRONG_SMOOTHING)(tumor, np.ones((70, 60)))
    assert refined[0][42:46, 30].max() < 0.5
    for result in refined:
        assert (result[10:40, 10:50] >= 0.9).mean() >= 0.9
        assert (result[60, 10:50] >= 0.9).mean() >= 0.9


def test_protected_size_is_in_micrometers():
    tumor = np.full((20, 20), 0.02)
    tumor[9, 9] = 0.95
    assert SlideCRF(STRONG_SMOOTHING)(tumor, np.ones((20, 20))).max() < 0.5
    assert SlideCRF(replace(STRONG_SMOOTHING, cell_um=128))(tumor, np.ones((20, 20))).max() == pytest.approx(0.95)


def test_negative_empty_and_all_tumor_slides_are_unchanged():
    tumor, tissue, low, high, _ = create_grid()
    np.testing.assert_allclose(SlideCRF()(tumor / 2, tissue, low, high), np.nan_to_num(tumor / 2), atol=1e-7)
    assert not SlideCRF()(tumor, tissue & False, low, high).any()
    np.testing.assert_array_equal(SlideCRF()(np.ones(tumor.shape), tissue, low * 0, high), tissue)


def test_settings_round_trip_through_json():
    settings = SlideCRFSettings(sigma=np.float32(3), features=np.int64(4), solver="proximal")
    assert SlideCRFSettings.from_dict(json.loads(json.dumps(settings.to_dict()))) == settings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"format_version": 2}, "format_version is 2"),
        ({"sigm": 2}, "unknown field 'sigm'"),
        ({"sigma": "2"}, "sigma must be a finite number, above 0"),
        ({"low_weight": -1}, "low_weight must be a finite number, 0 or more"),
        ({"features": 0}, "features must be"),
        ({"solver": "adam"}, "solver must be"),
        ({"confident": 90}, "confident <= 1"),
    ],
)
def test_invalid_settings_are_rejected(values, message):
    with pytest.raises(InputError, match=message):
        SlideCRF(values)


@pytest.mark.parametrize(
    ("field", "corrupt", "message"),
    [
        ("tumor", lambda values: values * 255, "from 0 to 1"),
        ("tissue", lambda values: values | True, "got nan"),
        ("tissue", np.transpose, r"tissue shaped \(40, 48\)"),
        ("low", np.transpose, r"low shaped \(channels, 40, 48\)"),
        ("high", lambda values: values * np.inf, "must be finite"),
    ],
)
def test_invalid_grids_are_rejected(field, corrupt, message):
    grid = create_grid()
    with pytest.raises(InputError, match=message):
        SlideCRF()(*grid._replace(**{field: corrupt(getattr(grid, field))})[:4])


def test_search_result_generalizes_to_held_out_slide():
    candidates = {"smoothness_weight": [0, 100], "high_weight": [0.1, 4]}
    best, rows = search_slide_crf(
        [create_grid(1), create_grid(2)], {"low_weight": 0, "sigma": 4, "cell_um": 8}, candidates
    )
    assert (best.smoothness_weight, best.high_weight, best.cell_um) == (0, 4, 8)
    assert len(json.loads(json.dumps(rows))) == 5
    grid = create_grid(3)
    assert count_errors(SlideCRF(best)(*grid[:4]), grid) < 0.1 * count_errors(grid.tumor, grid)


def test_search_disables_crf_on_tie():
    grid = create_grid()
    best, rows = search_slide_crf([grid], {"iterations": 1}, score=lambda maps: 1)
    assert len(rows) == 25
    np.testing.assert_allclose(SlideCRF(best)(*grid[:4]), np.nan_to_num(grid.tumor), atol=1e-7)


def test_search_rejects_invalid_arguments():
    grid = create_grid()
    for arguments, message in [
        (([],), "grids is empty"),
        (([grid._replace(truth=grid.truth & False)],), "no validation grid has tumor"),
        (([grid], None, {"sigma": 2}), "must be a non-empty list"),
        (([grid], None, {"width": [2]}), "unknown field"),
        (([grid], None, None, lambda maps: np.nan), "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            search_slide_crf(*arguments)
