import itertools

import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy.spatial.distance import cdist

from monai_ext.data import InputError
from monai_ext.ops import Needle
from monai_ext.phantoms import NeedleSimulator
from monai_ext.phantoms.needle.anatomy import draw_cavity, draw_fold, draw_vessel

AFFINE, SHAPE = np.diag([0.4, -0.4, 0.4, 1]), (64, 64, 48)


def test_needle_enters_at_boundary_with_configured_parameters():
    simulator = NeedleSimulator(length=(8, 15), steepness=(20, 50), distractors=(0, 0))
    for seed in range(8):
        volume = np.full(SHAPE, 50, np.float32)
        needle = simulator(volume, AFFINE, np.random.default_rng(seed), beam_axis=1)
        entry = apply_affine(np.linalg.inv(AFFINE), needle.entry)
        assert np.minimum(entry, np.array(SHAPE) - 1 - entry).min() < 0.5
        assert 8 <= needle.length <= 15
        assert 20 <= np.degrees(np.arcsin(-needle.direction[1])) <= 50
        assert needle.diameter in (0.72, 1.47)
        assert volume[needle.mask(SHAPE, AFFINE) > 0].mean() > 65


def test_echo_decreases_with_angle_and_shadow_is_distal():
    beam, peaks, minima = np.array([0.0, -1, 0]), [], []
    for tip in ([20.0, -9, 10], [7.0, -24, 10]):
        for seed in range(6):
            volume, needle = np.full(SHAPE, 50, np.float32), Needle(np.array([4.0, -8, 10]), np.array(tip), 1.47)
            NeedleSimulator().draw_needle(volume, AFFINE, needle, beam, 50, np.random.default_rng(seed))
            peaks.append(volume[needle.mask(SHAPE, AFFINE) > 0].mean() - 50)
            minima.append(volume.min())
            assert (volume[:, :12] == 50).all()
    assert np.mean(peaks[6:]) < 0.7 * np.mean(peaks[:6])
    assert min(minima) < 40
    assert max(minima) > 49.9


def test_invalid_range_and_unusable_volumes_are_rejected():
    with pytest.raises(InputError, match="length must be"):
        NeedleSimulator(length=(30, 10))
    with pytest.raises(InputError, match="blank"):
        NeedleSimulator()(np.zeros(SHAPE, np.float32), AFFINE, np.random.default_rng(0))
    with pytest.raises(InputError, match="field of view is too small"):
        NeedleSimulator()(np.ones((8, 8, 8), np.float32), AFFINE, np.random.default_rng(0))


def test_several_needles_are_separate_and_visible():
    volume = np.full(SHAPE, 50, np.float32)
    needles = NeedleSimulator(length=(8, 15), distractors=(0, 0)).insert_needles(
        volume, AFFINE, np.random.default_rng(0), 1, 5
    )
    axes = [needle.at(np.linspace(0, needle.length, 50)) for needle in needles]
    assert len(needles) == 5
    assert min(cdist(first, second).min() for first, second in itertools.combinations(axes, 2)) > 2.5
    assert min(volume[needle.mask(SHAPE, AFFINE) > 0].mean() for needle in needles) > 60


def test_anatomy_stays_in_field_of_view_and_vessel_is_not_straight():
    rng, center = np.random.default_rng(0), np.full(3, 11.0)
    for draw in (draw_cavity, draw_fold, draw_vessel):
        volume = np.ones((44,) * 3, np.float32)
        volume[:4] = 0
        draw(volume, 0.5, center, rng)
        assert not volume[:4].any()
        assert volume[22, 22, 22] < 0.05 if draw is draw_cavity else volume[22, 22, 22] > 1.3
    points = 0.5 * np.argwhere(volume > 1 + 0.5 * (volume.max() - 1))
    assert np.ptp((points - points.mean(0)) @ np.linalg.eigh(np.cov(points.T))[1][:, 1]) > 2
