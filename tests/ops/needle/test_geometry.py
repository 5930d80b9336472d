import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_ext.data import read_scan
from monai_ext.ops import (
    Needle,
    echo_prominence,
    fit_needles,
    judge_needle,
    orient_needle,
    orthogonal_planes,
    sample_grids,
)
from monai_ext.ops.needle.detection import detect_needles
from monai_ext.ops.needle.shape import normalize_vectors, orthogonalize_vectors

SHAPE = (70, 60, 64)


def create_oblique_affine(rng, sizes=(0.4, 0.5, 0.45)):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() * sizes
    affine[:3, 3] = rng.uniform(-100, 100, 3)
    return affine


def create_random_needle(affine, rng, bow=0.0):
    """Create a needle from the volume's first face to an interior point."""
    entry, tip = apply_affine(affine, np.array([[0, 12, 15], [50, 40, 42]]) + rng.uniform(-5, 5, (2, 3)) * [0, 1, 1])
    return Needle(
        entry,
        tip,
        rng.choice([0.72, 1.47]),
        bow * orthogonalize_vectors(rng.normal(size=3), normalize_vectors(tip - entry)),
    )


def detect_best_needle(probabilities, affine, **options):
    view = np.ones(probabilities.shape)
    needles = [
        judge_needle(n, view, affine, check_echo=False) for n in fit_needles(probabilities, affine, 3, **options)
    ]
    return orient_needle(max(needles, key=lambda needle: needle.confidence), view, affine)


@pytest.mark.parametrize("bow", [0.0, 1.5])
def test_mask_matches_exhaustive_voxel_test(bow):
    rng = np.random.default_rng(0)
    affine = create_oblique_affine(rng)
    needle = create_random_needle(affine, rng, bow)
    points = apply_affine(affine, np.moveaxis(np.indices(SHAPE), 0, -1))
    along = (points - needle.entry) @ needle.direction
    inside = np.linalg.norm(points - needle.at(along), axis=-1) <= needle.diameter / 2
    np.testing.assert_array_equal(needle.mask(SHAPE, affine), inside & (along >= 0) & (along < needle.length))


@pytest.mark.parametrize("seed", range(4))
def test_fit_is_robust_to_gap_noise_blob_and_sheet(seed):
    rng = np.random.default_rng(seed)
    affine = create_oblique_affine(rng)
    needle = create_random_needle(affine, rng)
    probabilities = needle.mask(SHAPE, affine).astype(np.float32)
    probabilities[20:26] = 0
    probabilities[rng.random(SHAPE) < 0.001] = 0.6
    probabilities[58:66, 3:11, 50:58] = probabilities[40:64, 54, 2:14] = 0.9
    actual = detect_best_needle(probabilities, affine)
    assert np.linalg.norm(actual.tip - needle.tip) < 0.7
    assert np.linalg.norm(actual.entry - needle.entry) < 1
    assert actual.direction @ needle.direction > np.cos(np.radians(1))
    assert actual.diameter == pytest.approx(needle.diameter, rel=0.12)
    assert actual.confidence > 0.8
    assert not actual.bow.any()


@pytest.mark.parametrize(("axis", "bow"), [("auto", 1.0), ("parabolic", 2.5)])
def test_bent_needle_is_fitted_as_parabola(axis, bow):
    rng = np.random.default_rng(1)
    affine = create_oblique_affine(rng)
    needle = create_random_needle(affine, rng, bow)
    actual = detect_best_needle(needle.mask(SHAPE, affine), affine, axis=axis)
    np.testing.assert_allclose(actual.bow, needle.bow, atol=0.15)
    assert np.linalg.norm(actual.tip - needle.tip) < 0.4
    assert not detect_best_needle(needle.mask(SHAPE, affine), affine, axis="straight").bow.any()


@pytest.mark.parametrize("seed", range(3))
def test_fit_is_invariant_to_grid_orientation_and_spacing(seed):
    rng = np.random.default_rng(seed)
    affine = create_oblique_affine(rng)
    needle = create_random_needle(affine, rng)
    mask, order = needle.mask(SHAPE, affine), rng.permutation(3)
    flip = np.diag([-1.0, 1, 1, 1])
    flip[0, 3] = SHAPE[0] - 1
    expected = detect_best_needle(mask, affine)
    reoriented = detect_best_needle(mask[::-1].transpose(order), (affine @ flip)[:, [*order, 3]])
    np.testing.assert_allclose([reoriented.entry, reoriented.tip], [expected.entry, expected.tip], atol=0.05)
    finer = affine / [1.5, 1.5, 1.5, 1]
    np.testing.assert_allclose(detect_best_needle(needle.mask((105, 90, 96), finer), finer).tip, expected.tip, atol=0.4)


def test_empty_map_single_voxel_and_noise_give_no_confident_needle():
    probabilities, affine = np.zeros(SHAPE, np.float32), np.diag([0.5, 0.5, 0.5, 1])
    assert fit_needles(probabilities, affine) == []
    probabilities[30, 30, 30] = 1
    assert fit_needles(probabilities, affine) == []
    probabilities[30:36, 30:35, 30:35] = probabilities[np.random.default_rng(0).random(SHAPE) < 0.002] = 1
    assert detect_best_needle(probabilities, affine).confidence < 0.5


def test_tip_is_deeper_end_or_end_farther_from_edge():
    image, needle = np.ones((60, 60, 60)), Needle(np.array([25.0, 28, 30]), np.array([40.0, 35, 30]), 1.0)
    for given in (needle, needle.reversed()):
        np.testing.assert_array_equal(orient_needle(given, image, np.eye(4), beam_axis=1).tip, needle.tip)
    np.testing.assert_array_equal(orient_needle(needle, image, np.eye(4), beam_axis="1-").tip, needle.entry)
    assert not orient_needle(needle, image, np.eye(4)).tip_certain
    image[41:] = 0
    by_edge, in_conflict = (orient_needle(needle, image, np.eye(4), beam_axis) for beam_axis in (None, 1))
    np.testing.assert_array_equal([by_edge.tip, in_conflict.tip], [needle.entry, needle.tip])
    assert (by_edge.tip_certain, in_conflict.tip_certain) == (True, False)


def test_line_in_sheet_has_low_prominence():
    x, y, z = np.indices((40, 40, 40)) * 0.5
    line, affine = Needle(np.array([0.0, 10, 10]), np.array([18.0, 10, 10]), 1.0), np.diag([0.5, 0.5, 0.5, 1])
    speckle, sheet = np.random.default_rng(0).rayleigh(1, x.shape), np.exp(-((y + z - 20) ** 2))
    shapes = {"needle": np.exp(-((y - 10) ** 2) - (z - 10) ** 2), "sheet": sheet, "edge": sheet * (y > 9.5)}
    scores = {name: echo_prominence(line, speckle * (1 + 2 * shape), affine) for name, shape in shapes.items()}
    assert scores["needle"] > 0.7
    assert max(scores["sheet"], scores["edge"]) < 0.4


def test_real_wires_are_fitted(real_data):
    """The phantom has two layers of three wires, in the shape of an N: four are parallel."""
    scan = read_scan(real_data / "msi_us/plus_us/NwirePhantomFreehandReconstructed.mha")
    wires = fit_needles(scan.values[0] > 60, scan.affine, count=10, axis="straight")
    directions = np.array([wire.direction for wire in wires if wire.length > 20])
    assert (np.abs(directions @ directions.T) > np.cos(np.radians(2))).sum(1).max() >= 4


def test_sample_grids_matches_scipy_and_is_zero_outside():
    rng = np.random.default_rng(0)
    volume, centers, steps = rng.random((9, 8, 7)), rng.uniform(0, 8, (5, 3)), rng.normal(size=(5, 3, 3))
    offsets = np.moveaxis(np.indices((2, 5, 4)), 0, -1) - [0.5, 2, 1.5]
    points = centers[:, None, None, None] + np.einsum("ijka,nab->nijkb", offsets, steps)
    expected = ndimage.map_coordinates(volume, np.moveaxis(points, -1, 0), order=1, mode="nearest")
    inside = ((points >= -0.5) & (points <= np.array(volume.shape) - 0.5)).all(-1)
    assert 0.2 < inside.mean() < 0.9
    np.testing.assert_allclose(sample_grids(volume, centers, steps, (2, 5, 4)), expected * inside, atol=1e-5)


def test_orthogonal_planes_match_padded_slices():
    volume, centers = torch.randn(2, 6, 7, 8), torch.tensor([[0, 0, 0], [5, 3, 7], [2, 6, 4]])
    padded = torch.nn.functional.pad(volume, [2] * 6, value=-3.0)
    for (x, y, z), planes in zip(centers, orthogonal_planes(volume, centers, 5, fill=-3), strict=True):
        cube = padded[:, x : x + 5, y : y + 5, z : z + 5]
        assert torch.equal(planes, torch.cat([cube[:, 2], cube[:, :, 2], cube[..., 2]]))
    with pytest.raises(ValueError, match="within the volume shape"):
        orthogonal_planes(volume, centers + 1, 5)


def test_detect_needles_ranks_candidates_from_maps_on_different_grids():
    affine, fine_affine = np.diag([0.5, 0.5, 0.5, 1]), np.diag([0.25, 0.25, 0.25, 1])
    short, long = (Needle(np.array([0.0, y, 8]), np.array([x, y, 8]), 1.47) for x, y in ((6.0, 5), (15.0, 12)))
    maps = [(short.mask(SHAPE, affine), affine), (long.mask(SHAPE, fine_affine), fine_affine)]
    actual = detect_needles(maps, (np.ones(SHAPE), affine), count=1, axis="auto", check_echo=False)
    assert [needle.length for needle in actual] == pytest.approx([15, 6], abs=0.5)
    assert actual[0].confidence > actual[1].confidence
