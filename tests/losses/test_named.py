import pytest
import torch

from monai_ext.data import InputError
from monai_ext.losses import segmentation_loss

# Two true positives, one false negative and two false positives among eight voxels.
LABEL = torch.tensor([1.0, 1, 1, 0, 0, 0, 0, 0]).reshape(1, 1, 2, 2, 2)
PREDICTION = torch.tensor([1.0, 1, 0, 1, 1, 0, 0, 0]).reshape(1, 1, 2, 2, 2)
LOGITS = 20 * torch.cat([1 - PREDICTION, PREDICTION], dim=1)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("dice", {}, 1 - 4 / 7),
        ("jaccard", {}, 1 - 2 / 5),
        ("tversky", {}, 1 - 2 / (2 + 0.7 * 1 + 0.3 * 2)),
        ("tversky", {"tversky_beta": 0.5}, 1 - 4 / 7),
        ("weighted_ce", {"class_weights": [1, 4]}, 20 * (4 + 2) / (3 * 4 + 5)),
        ("weighted_ce", {}, 20 * (3**-0.5 + 2 * 5**-0.5) / (3**0.5 + 5**0.5)),
    ],
)
def test_loss_matches_value_computed_from_counts(name, options, expected):
    assert float(segmentation_loss(name, **options)(LOGITS, LABEL)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["dice_ce", "dice", "jaccard", "tversky", "weighted_ce"])
def test_empty_label_gives_finite_gradients_at_every_level(name):
    levels = [torch.randn(2, 3, side, side, side, requires_grad=True) for side in (4, 2)]
    segmentation_loss(name)(levels, torch.zeros(2, 1, 4, 4, 4, dtype=torch.uint8)).backward()
    assert all(logits.grad.isfinite().all() for logits in levels)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"name": "focal"}, "one of dice_ce"), ({"name": "weighted_ce", "class_weights": [1]}, "must be 2 numbers")],
)
def test_invalid_setting_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        segmentation_loss(**options)(LOGITS, LABEL)
