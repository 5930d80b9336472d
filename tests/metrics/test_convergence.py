import pytest

from monai_ext.metrics.convergence import list_convergence_notes


@pytest.mark.parametrize(
    ("scores", "note_count"),
    [([0.2, 0.5, 0.6, 0.7], 1), ([0.2, 0.7, 0.6, 0.705], 0), ([0.5, None, None, 0.7], 1), ([None, None, None, 0.7], 0)],
)
def test_note_appears_only_if_the_last_quarter_raised_the_score(scores, note_count):
    history = [{"step": 100 * epoch, "val_dice": score} for epoch, score in enumerate(scores, 1)]
    assert len(list_convergence_notes(history)) == note_count
