"""The t-SNE figure of a classifier's features."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from monai_ext.data.writers.spectra_maps import get_class_colors
from monai_ext.visualize.classification import add_class_legend

__all__ = ["plot_feature_embedding", "sample_balanced_indices"]

MIN_POINTS, MAX_POINTS = 16, 500
PCA_COMPONENTS = 50
MAX_PERPLEXITY = 30
ITERATIONS = 500


def sample_balanced_indices(labels: np.ndarray | Sequence, count: int, seed: int = 0) -> np.ndarray:
    """Return up to `count` sorted random indices into `labels`, divided as equally as possible among its values.

    >>> sorted(np.array([0] * 90 + [1] * 2)[sample_balanced_indices([0] * 90 + [1] * 2, 5)].tolist())
    [0, 0, 0, 1, 1]
    """
    rng, labels = np.random.default_rng(seed), np.asarray(labels)
    candidates: list[tuple[float, int]] = []
    for value in np.unique(labels):
        indices = np.flatnonzero(labels == value)
        sampled = rng.choice(indices, min(count, len(indices)), replace=False)
        candidates += zip(np.arange(len(sampled)) + rng.random(), sampled, strict=True)  # the values take turns
    return np.sort(np.array([index for _, index in sorted(candidates)[:count]], int))


def plot_feature_embedding(
    features: np.ndarray, labels: np.ndarray, classes: Sequence[str], max_points: int = MAX_POINTS
) -> Figure | None:
    """Plot the t-SNE of (N, channels) `features`, colored by the class indices `labels`, with a fixed seed.

    Rows that are not finite or have a negative label are skipped. Returns None if fewer than 16 distinct rows remain.

    Args:
        features: one feature vector per sample.
        labels: the index of each sample's true class.
        classes: the class names.
        max_points: the size of the class-balanced sample that is embedded, which bounds the time.
    """
    features, labels = np.asarray(features), np.asarray(labels, int)
    rows = np.flatnonzero((labels >= 0) & np.isfinite(features).all(1))
    rows = rows[sample_balanced_indices(labels[rows], max_points)]
    if len({row.tobytes() for row in features[rows]}) < MIN_POINTS:
        return None
    order = np.random.default_rng(0).permutation(rows)  # so that no class is drawn on top of another
    points = _compute_tsne(features[order].astype(np.float32))
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], s=14, c=get_class_colors()[labels[order]] / 255, alpha=0.8, linewidths=0)
    axes.set(xticks=[], yticks=[], aspect=1, xlabel=f"{len(order)} samples; only local distances are meaningful")
    add_class_legend(figure, classes, "true class")
    return figure


def _compute_tsne(features: np.ndarray) -> np.ndarray:
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    if min(features.shape) > PCA_COMPONENTS:
        features = PCA(PCA_COMPONENTS, svd_solver="randomized", random_state=0).fit_transform(features)
    perplexity = min(MAX_PERPLEXITY, (len(features) - 1) / 3)
    initialization = "pca" if features.shape[1] > 1 else "random"
    tsne = TSNE(perplexity=perplexity, max_iter=ITERATIONS, init=initialization, random_state=0)
    return tsne.fit_transform(features)
