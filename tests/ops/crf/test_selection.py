import numpy as np
import pytest

from monai_ext.ops import mutual_information, select_features


def test_mutual_information_matches_analytic_values():
    rng = np.random.default_rng(0)
    probability = rng.random(8000)
    channels = np.stack([np.exp(probability), probability > np.median(probability), rng.random(8000), 0 * probability])
    np.testing.assert_allclose(mutual_information(channels, probability), [np.log(8), np.log(2), 0, 0], atol=0.01)


def test_selects_nonlinear_and_sparse_channels_with_rare_class():
    rng = np.random.default_rng(0)
    probability = np.concatenate([rng.uniform(0, 0.5, 20_000), rng.uniform(0.5, 1, 150)])
    descriptors = rng.normal(size=(40, len(probability)))
    descriptors[7] = (probability - 0.5) ** 2  # no correlation
    descriptors[21] = np.maximum(probability - 0.6, 0)  # 0 nearly everywhere
    descriptors[30] -= 6 * probability
    assert set(select_features(descriptors, probability, 3)) == {7, 21, 30}
    assert len(select_features(descriptors[:2], probability)) == 2


@pytest.mark.parametrize(
    ("descriptors", "count", "message"),
    [
        (np.ones((3, 5)), 5, r"\(3, 5\) and \(4,\)"),
        (np.full((3, 4), np.nan), 5, "finite"),
        (np.ones((3, 4)), 0, "count"),
    ],
)
def test_invalid_input_is_rejected(descriptors, count, message):
    with pytest.raises(ValueError, match=message):
        select_features(descriptors, np.linspace(0, 1, 4), count)
