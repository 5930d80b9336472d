"""Assign tooth indices to detections by dynamic programming."""

import numpy as np
from scipy.special import logsumexp

__all__ = ["best_rising_assignment"]


def best_rising_assignment(alone: np.ndarray, together: np.ndarray, dropping: np.ndarray) -> tuple[np.ndarray, float]:
    """Find the minimum-cost assignment of strictly increasing, and so unique, positions to T ordered items.

    Args:
        alone: (T, S), the unary cost of assigning a position to an item.
        together: (T, T, S, S), the pairwise cost of two consecutive assigned items and their positions.
        dropping: (T,), the cost of leaving an item unassigned.

    Returns:
        Each item's position, or -1 if it is unassigned, and the total cost.
    """
    item_count, position_count = alone.shape
    cumulative_drop_cost = np.r_[0, dropping.cumsum()]
    order_penalty = np.where(np.arange(position_count)[:, None] < np.arange(position_count), 0, np.inf)
    best_cost = alone + cumulative_drop_cost[:item_count, None]  # cost of the prefix that ends with this assignment
    previous = np.full((item_count, position_count), -1)
    for item in range(1, item_count):
        skip_cost = cumulative_drop_cost[item] - cumulative_drop_cost[1 : item + 1]
        path_costs = (
            best_cost[:item, :, None] + together[:item, item] + order_penalty + skip_cost[:, None, None]
        ).reshape(-1, position_count)
        extended_cost = path_costs.min(0) + alone[item]
        previous[item] = np.where(extended_cost < best_cost[item], path_costs.argmin(0), -1)
        best_cost[item] = np.minimum(best_cost[item], extended_cost)
    totals = best_cost + (cumulative_drop_cost[-1] - cumulative_drop_cost[1:])[:, None]
    assignment = np.full(item_count, -1)
    state = int(totals.argmin()) if item_count and totals.min() < cumulative_drop_cost[-1] else -1
    while state >= 0:
        item, assignment[state // position_count] = divmod(state, position_count)
        state = previous[item, assignment[item]]
    return assignment, float(totals.min(initial=cumulative_drop_cost[-1]))


def compute_assignment_marginals(unary_costs: np.ndarray, pair_costs: np.ndarray, drop_costs: np.ndarray) -> np.ndarray:
    """Return the probability (T, S) that an item has a position, by the forward-backward algorithm.

    The costs are those of `best_rising_assignment`, and each valid assignment has the weight exp(-cost).
    """
    forward = _sum_prefixes(unary_costs, pair_costs, drop_costs)
    reversed_pair_costs = np.flip(pair_costs).transpose(1, 0, 3, 2)
    backward = np.flip(_sum_prefixes(np.flip(unary_costs), reversed_pair_costs, drop_costs[::-1]))
    suffix_drop_costs = drop_costs.sum() - drop_costs.cumsum()
    log_total = logsumexp(np.r_[(forward - suffix_drop_costs[:, None]).ravel(), -drop_costs.sum()])
    return np.exp(forward + backward + unary_costs - log_total)


def _sum_prefixes(unary_costs: np.ndarray, pair_costs: np.ndarray, drop_costs: np.ndarray) -> np.ndarray:
    """Return the log of the total weight (T, S) of the partial assignments that end with an item at a position."""
    item_count, position_count = unary_costs.shape
    cumulative_drop_cost = np.r_[0, drop_costs.cumsum()]
    order_penalty = np.where(np.arange(position_count)[:, None] < np.arange(position_count), 0, np.inf)
    log_weights = -unary_costs - cumulative_drop_cost[:item_count, None]
    for item in range(1, item_count):
        skip_cost = cumulative_drop_cost[item] - cumulative_drop_cost[1 : item + 1]
        paths = log_weights[:item, :, None] - pair_costs[:item, item] - order_penalty - skip_cost[:, None, None]
        extended = np.logaddexp.reduce(paths.reshape(-1, position_count)) - unary_costs[item]
        log_weights[item] = np.logaddexp(log_weights[item], extended)
    return log_weights
