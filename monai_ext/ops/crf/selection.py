"""Select the descriptor channels for a CRF's appearance kernel by mutual information."""

import numpy as np

__all__ = ["mutual_information", "select_features"]

SAMPLES_PER_CLASS = 1000
MAX_BINS = 8


def mutual_information(descriptors: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """Estimate the mutual information of each channel of (channels, N) `descriptors` with (N,) `probability`.

    The result is in nats, and is computed from quantile bins.
    """
    _check_shapes(descriptors, probability)
    if not np.isfinite(descriptors).all():
        raise ValueError("descriptors must be finite")
    bin_count = int(np.clip(np.sqrt(len(probability) / 5), 2, MAX_BINS))
    target, scores = _quantize_values(probability, bin_count), np.empty(len(descriptors))
    for index, channel in enumerate(descriptors):
        pairs = _quantize_values(channel, bin_count) * bin_count + target
        joint = np.bincount(pairs, minlength=bin_count**2).reshape(bin_count, bin_count)
        scores[index] = _compute_entropy(joint.sum(0)) + _compute_entropy(joint.sum(1)) - _compute_entropy(joint)
    return scores


def select_features(
    descriptors: np.ndarray, probability: np.ndarray, count: int = 5, threshold: float = 0.5
) -> np.ndarray:
    """Return the indices of the `count` most informative channels of (channels, N) `descriptors`, best first.

    Mutual information with the (N,) `probability` is measured on up to 1,000 cells from each side of `threshold`,
    sampled with a fixed seed.
    """
    _check_shapes(descriptors, probability)
    if count < 1:
        raise ValueError(f"count must be 1 or more, got {count}")
    sample = sample_balanced_indices(probability, threshold)
    return select_best_channels(descriptors[:, sample], probability[sample], count)


def select_best_channels(descriptors: np.ndarray, probability: np.ndarray, count: int) -> np.ndarray:
    """Like `select_features`, for cells that have already been sampled."""
    return np.argsort(-mutual_information(descriptors, probability), kind="stable")[:count]


def sample_balanced_indices(probability: np.ndarray, threshold: float) -> np.ndarray:
    """Return sorted indices, equally many above and below `threshold`. The minority class is oversampled."""
    groups = [group for group in map(np.flatnonzero, (probability > threshold, probability <= threshold)) if len(group)]
    rng, size = np.random.default_rng(0), min(SAMPLES_PER_CLASS, max(map(len, groups)))
    samples = [np.resize(rng.choice(group, min(size, len(group)), replace=False), size) for group in groups]
    return np.sort(np.concatenate(samples))


def _check_shapes(descriptors: np.ndarray, probability: np.ndarray) -> None:
    if descriptors.ndim != 2 or descriptors.shape[1:] != probability.shape or not descriptors.size:
        raise ValueError(
            f"expected descriptors (channels, N) and probability (N,), got {descriptors.shape} and {probability.shape}"
        )


def _quantize_values(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the quantile bin of each value. Equal values, such as the zeros after a ReLU, share a bin."""
    values = np.asarray(values, np.float32)
    edges = np.sort(values)[np.arange(1, bin_count) * len(values) // bin_count, None]
    # Binning by mid-rank separates a run of equal values from both its neighbors.
    return ((values > edges).sum(0) + (values >= edges).sum(0)) // 2


def _compute_entropy(counts: np.ndarray) -> float:
    frequencies = counts[counts > 0] / counts.sum()
    return float(-(frequencies * np.log(frequencies)).sum())
