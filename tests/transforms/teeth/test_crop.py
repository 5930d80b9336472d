import pickle

import numpy as np
import pytest
import torch

from monai_ext.transforms import AlignJawd, RandJawCropd
from monai_ext.transforms.teeth.augment import TOOTH_DISTANCE, TOOTH_INDEX, build_base_rows, close_gap
from tests.transforms.teeth.phantom_jaw import load_jaw


@pytest.fixture(scope="module")
def aligned_jaw():
    return AlignJawd()(load_jaw())


def test_crops_have_adjacent_teeth_with_indices_increasing_along_x(aligned_jaw):
    crop = RandJawCropd((2, 4), 400, views=1).set_random_state(0)
    for _ in range(12):
        item = crop(aligned_jaw)
        assert 1 <= len(item["slots"]) <= 6  # including fragments of adjacent teeth
        assert item["slots"].max() - item["slots"].min() < 6
        for tooth_index, box in zip(item["slots"], item["boxes"], strict=True):
            assert ((item["queries"][item["label"] == tooth_index, :3] - box[:3]).abs() <= box[3:] / 2 + 1e-4).all()
            assert tooth_index in range(6, 12) or (box[0] > 0) == (tooth_index > 8)


def test_crop_is_reproducible_and_does_not_modify_input(aligned_jaw):
    original = {key: aligned_jaw[key].clone() for key in ("surface", "queries", "outline")}
    crop = RandJawCropd().set_random_state(1)
    copy = pickle.loads(pickle.dumps(crop))
    for _ in range(5):
        torch.testing.assert_close(crop(aligned_jaw), copy(aligned_jaw))
    torch.testing.assert_close({key: aligned_jaw[key] for key in original}, original)


def test_fovea_has_higher_density_and_loss_weight(aligned_jaw):
    fovea = {"spacing": 1.2, "points": 400, "sigma": 8.0, "floor": 0.02, "weighted_loss": True}
    item = RandJawCropd((16, 16), views=0, fovea=fovea).set_random_state(0)(aligned_jaw)
    center = item["queries"][item["weight"].argmax(), :3]
    distances = (item["queries"][:, :3] - center).norm(dim=1)
    assert item["image"].shape == (7, 400)
    assert ((item["image"][:3].T - center).norm(dim=1) < 16).float().mean() > 0.55
    torch.testing.assert_close(item["weight"], (-(distances**2) / 128).exp().clamp_min(0.02), atol=0.08, rtol=0)


def test_foveated_queries_stay_on_the_surface_sample(aligned_jaw):
    fovea = {"spacing": 1.2, "points": 300, "sigma": 6.0, "floor": 0.0, "weighted_loss": True}
    item = RandJawCropd((16, 16), 30_000, views=0, fovea=fovea).set_random_state(0)(aligned_jaw)
    assert torch.cdist(item["queries"][:, :3], item["image"][:3].T).amin(1).quantile(0.9) < 3


@pytest.mark.parametrize(("removed", "mesial", "distal"), [(5, 6, 4), (13, 12, 14)])
def test_closed_gap_makes_the_neighbors_adjacent(aligned_jaw, removed, mesial, distal):
    def get_crown(table, tooth_index):
        return torch.from_numpy(table[table[:, TOOTH_INDEX] == tooth_index, :3])

    original = aligned_jaw["queries"].numpy()
    (closed,) = close_gap([original], removed)
    gaps = [torch.cdist(get_crown(table, mesial), get_crown(table, distal)).min() for table in (original, closed)]
    assert gaps[0] > 5
    assert gaps[1] < 2
    assert not len(get_crown(closed, removed))
    assert torch.equal(get_crown(closed, mesial), get_crown(original, mesial))


def test_base_has_vertical_walls_and_a_horizontal_floor(aligned_jaw):
    surface = aligned_jaw["surface"].numpy()
    base = build_base_rows(surface[surface[:, TOOTH_DISTANCE] < 3], 3, -12)
    is_floor = base[:, 2] == -12
    assert 0.1 < is_floor.mean() < 0.9
    np.testing.assert_array_equal(base[:, 5], is_floor)
    assert not base[:, TOOTH_INDEX].any()
