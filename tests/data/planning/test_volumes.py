from unittest.mock import Mock

import numpy as np
import pytest

from monai_ext.data import InputError, inspect_volume_case, plan_volume_training
from monai_ext.phantoms import volume_phantom
from tests.data.segmentation_cases import write_volume_case


def add_statistics(case):
    return case | {"facts": inspect_volume_case(case)}


def make_plan(cases, **options):
    return plan_volume_training(cases, cases, **options)


@pytest.fixture
def ct_case(tmp_path):
    return add_statistics(write_volume_case(tmp_path, "ct", *volume_phantom()))


def override_geometry(case, size, spacing, thickness=8):
    shapes = {value: shape | {"thickness": thickness} for value, shape in case["facts"]["shapes"].items()}
    return case | {"facts": case["facts"] | {"size": size, "spacing": spacing, "shapes": shapes}}


def test_fingerprint_measures_sphere_in_ras_order(tmp_path):
    radius = np.linalg.norm((np.moveaxis(np.indices((41, 31, 21)), 0, -1) - (25, 15, 8)) * (1, 1, 2), axis=-1)
    case = write_volume_case(tmp_path, "a", radius, np.uint8(7) * (radius < 10), (1, 1, 2), ((2, -1), (0, 1), (1, -1)))
    statistics = inspect_volume_case(case)
    assert (statistics["size"], statistics["spacing"]) == ([41, 31, 21], [1, 1, 2])
    assert statistics["shapes"][7]["offset"] == pytest.approx([5, 0, -2])
    assert statistics["shapes"][7]["thickness"] == pytest.approx(20, rel=0.05)
    assert statistics["shapes"][7]["smallest_component_mm3"] == pytest.approx(4 / 3 * np.pi * 1000, rel=0.05)


def test_ct_is_windowed_and_mr_is_z_scored(tmp_path, ct_case):
    low, high = make_plan([ct_case])["window"]
    assert low < 30
    assert 145 < high < 600
    image, label = volume_phantom()
    assert make_plan([add_statistics(write_volume_case(tmp_path, "mr", image + 1100, label))])["window"] is None
    assert (
        make_plan([ct_case], window=[-160, 240], binary=True).items()
        >= {"window": [-160, 240], "label_values": None}.items()
    )


def test_thick_slice_axis_is_pooled_late_and_not_rotated(ct_case):
    plan = make_plan([override_geometry(ct_case, [512, 512, 60], [0.7, 0.7, 5.0])])
    assert plan["strides"][:3] == [[2, 2, 1], [2, 2, 1], [2, 2, 2]]
    assert plan["kernel_sizes"][:3] == [[3, 3, 1], [3, 3, 1], [3, 3, 3]]
    assert plan["rotation"][:2] == [0, 0]
    assert np.prod(plan["patch_size"]) == pytest.approx(64**3, rel=0.25)
    assert np.ptp(np.multiply(plan["patch_size"], [0.7, 0.7, 5])) < 20
    assert not (plan["patch_size"] % np.prod(plan["strides"], axis=0)).any()


def test_thick_organs_get_coarser_spacing_and_initial_strides_are_kept(ct_case):
    case = override_geometry(ct_case, [512, 512, 300], [0.8, 0.8, 1.0], thickness=48)
    assert [axis[1] for axis in make_plan([case])["spacing"]] == [2, 2, 2]
    assert [axis[1] for axis in make_plan([case], spacing=[1, 1, 3])["spacing"]] == [1, 1, 3]
    assert (
        make_plan([case], earlier=make_plan([ct_case]))["strides"]
        == make_plan([ct_case])["strides"]
        != make_plan([case])["strides"]
    )


@pytest.mark.parametrize("size", [[64, 64, 1], [3, 3, 3], [2000, 6, 6]])
def test_degenerate_size_gets_valid_plan(ct_case, size):
    plan = make_plan([override_geometry(ct_case, size, [1, 1, 1])], patch_voxels=4096)
    assert len(plan["kernel_sizes"]) == len(plan["strides"]) + 1 >= 2
    assert 0 < np.prod(plan["patch_size"]) <= 2 * 4096


def test_lateralized_classes_disable_mirroring(tmp_path):
    cases = []
    for case_index, (x, y, z) in enumerate([(1, 1, 1), (12, 16, 16), (1, 16, 1), (12, 1, 16)]):
        label = np.zeros((20, 20, 20), np.uint8)
        label[x : x + 3, y : y + 3, z : z + 3], label[x + 4 : x + 7, y : y + 3, z : z + 3] = 1, 2
        label[0, 10, 10] = label[19, 10, 10] = 2 * (case_index == 0)
        label[10, :8, 10] = 2 * (case_index == 1)
        cases.append(add_statistics(write_volume_case(tmp_path, str(case_index), label, label, (1, 1, 1))))
    assert 0 not in make_plan(cases)["mirror_axes"]
    assert make_plan(cases)["single_pieces"] == [1]
    assert make_plan(cases, binary=True)["mirror_axes"] == [0, 1, 2]


def test_implausible_spacing_and_invalid_settings_are_rejected(ct_case):
    wrong_unit_case = override_geometry(ct_case, [32, 24, 16], [2000, 2000, 3000]) | {"image": "meters.nii"}
    with pytest.raises(InputError, match=r"meters.nii: spacing .* check the unit"):
        make_plan([ct_case, ct_case, wrong_unit_case])
    for name, value in {"spacing": 2, "window": "soft", "class_names": ["one"], "modality": "PET"}.items():
        with pytest.raises(InputError, match=name):
            make_plan([ct_case], **{name: value})


def make_head_case(directory, name, left_hu=-40, has_lateral_organ=False):
    """Write a CT with two glands around a cord, in a field of view with padding below the HU of air."""
    image, label = np.full((64, 64, 96), -3024, np.int16), np.zeros((64, 64, 96), np.uint8)
    image[2:-2, 2:-2], image[16:48, 16:48] = -1000, 40
    label[20:26, 28:34, 10:18], label[38:44, 28:34, 10:18], label[30:34, 28:32, 6:22] = 1, 2, 3
    label[20:26, 36:40, 10:18] = 4 * has_lateral_organ
    image[label == 1], image[label == 2], image[label == 3] = left_hu, -40, 10
    image += np.random.default_rng(0).integers(-50, 51, image.shape, np.int16) * (image > -500)
    return add_statistics(write_volume_case(directory, name, image, label, (4, 4, 4)))


def test_symmetric_organs_are_paired(tmp_path):
    assert make_plan([make_head_case(tmp_path, "a")])["mirror_pairs"] == [[1, 2]]
    assert make_plan([make_head_case(tmp_path, "b", left_hu=200)])["mirror_pairs"] == []
    assert make_plan([make_head_case(tmp_path, "c", has_lateral_organ=True)])["mirror_pairs"] == []


def test_small_organs_in_a_ct_are_cropped_located_and_companded(tmp_path):
    cases = [make_head_case(tmp_path, "a")]
    assert cases[0]["facts"]["body_fraction"] == (48 / 64) ** 2
    plan = make_plan(cases, minutes=1)
    assert (plan["crop_to_body"], plan["locate"], plan["patch_size"]) == (True, True, [32, 32, 32])
    assert plan["companding"] == pytest.approx([-40, 40], abs=5)
    assert make_plan(cases, window=[-160, 240])["companding"] is None
    assert not make_plan(cases, window=[0, 1000])["crop_to_body"]
    assert make_plan(cases, earlier={"window": [-160, 240]})["companding"] is None


def test_plan_grows_with_the_time_budget_and_the_device(ct_case, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    cases = [override_geometry(ct_case, [256, 256, 256], [4, 4, 4])]
    short_plan, long_plan = (make_plan(cases, minutes=minutes) for minutes in (10, 600))
    assert short_plan["patch_size"] == [32] * 3
    assert long_plan["patch_size"] == pytest.approx([100] * 3, abs=16)
    cases = [override_geometry(ct_case, [512, 512, 512], [0.5, 0.5, 0.5])]
    for gigabytes, side in ((4, 48), (80, 128)):
        monkeypatch.setattr("torch.cuda.get_device_properties", Mock(return_value=Mock(total_memory=gigabytes * 10**9)))
        plan = make_plan(cases, device="cuda")
        assert (plan["patch_size"], plan["network_channels"][0]) == (pytest.approx([side] * 3, abs=8), 32)
    for earlier in (short_plan, {}):
        assert make_plan(cases, device="cuda", earlier=earlier)["network_channels"][0] == 16
    assert make_plan(cases, device="cuda", resumed=short_plan) == short_plan
