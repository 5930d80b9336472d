import itertools

import numpy as np
import pytest

from monai_ext.ops import best_rising_assignment
from monai_ext.ops.teeth.numbering import compute_assignment_marginals


@pytest.mark.parametrize("seed", range(12))
def test_assignment_and_marginals_match_brute_force(seed):
    rng, count = np.random.default_rng(seed), seed % 6
    alone, together, dropping = rng.random((count, 4)), rng.random((count, count, 4, 4)), 2 * rng.random(count)

    def compute_cost(positions):
        assigned = [(item, position) for item, position in enumerate(positions) if position >= 0]
        steps = [together[a, b, p, q] if p < q else np.inf for (a, p), (b, q) in itertools.pairwise(assigned)]
        return sum(alone[pair] for pair in assigned) + sum(steps) + dropping[np.array(positions) < 0].sum()

    positions, total = best_rising_assignment(alone, together, dropping)
    assert (
        total
        == pytest.approx(compute_cost(positions))
        == min(map(compute_cost, itertools.product(range(-1, 4), repeat=count)))
    )

    expected = np.zeros((count, 5))
    weights = {
        positions: np.exp(-compute_cost(positions)) for positions in itertools.product(range(-1, 4), repeat=count)
    }
    total_weight = sum(weights.values())
    for assignment, weight in weights.items():
        expected[list(range(count)), list(assignment)] += weight / total_weight
    np.testing.assert_allclose(compute_assignment_marginals(alone, together, dropping), expected[:, :4])
