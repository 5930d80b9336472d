"""Find markers: the m/z values that contribute most to a network's predictions."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from monai_ext.data import MassAxis
from monai_ext.data.planning.spectra_axis import ISOTOPE_SPACING

__all__ = ["attribute_bins", "find_markers", "pool_markers"]

MAX_CANDIDATES, MAX_ISOTOPES = 300, 6
MIN_ISOTOPE_HEIGHT, MIN_ISOTOPE_CONTRAST = 0.15, 0.5


def attribute_bins(
    network: torch.nn.Module, spectra: torch.Tensor, labels: torch.Tensor, pairs: int = 256, seed: int = 0
) -> np.ndarray:
    """Return (classes, bins): each bin's contribution to a class's logit margin over the other classes.

    The method is expected gradients: the gradient at a point between a random spectrum of the class and one of another
    class, multiplied by their difference. A row sums to the difference in margin between the two.

    Args:
        network: the classifier, in evaluation mode.
        spectra: the inputs, (N, 1, bins).
        labels: (N,) class indices. Every class must be present.
        pairs: the number of pairs sampled per class.
        seed: the random seed for sampling.
    """
    generator, class_count = torch.Generator().manual_seed(seed), int(labels.max()) + 1
    device, weights = next(network.parameters()).device, 1 / labels.bincount()[labels]
    attributions = torch.zeros(class_count, spectra.shape[-1])
    for target in range(class_count):
        samples = [
            torch.multinomial(weights * mask, pairs, True, generator=generator)
            for mask in (labels == target, labels != target)
        ]
        fractions = (torch.arange(pairs) + 0.5) / pairs
        for target_rows, other_rows, fraction in zip(*(part.split(16) for part in (*samples, fractions)), strict=True):
            start, difference = spectra[other_rows].to(device), (spectra[target_rows] - spectra[other_rows]).to(device)
            interpolated = (start + fraction[:, None, None].to(device) * difference).requires_grad_()
            # cuDNN's LSTM has no gradient in evaluation mode.
            with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
                logits = network(interpolated)
                margin = (logits[:, target] - logits.mean(1)) * class_count / (class_count - 1)
                attributions[target] += (torch.autograd.grad(margin.sum(), interpolated)[0] * difference).sum(
                    (0, 1)
                ).cpu() / pairs
    return attributions.numpy()


def find_markers(
    network: torch.nn.Module,
    spectra: torch.Tensor,
    labels: torch.Tensor,
    axis: MassAxis,
    classes: Sequence[str],
    count: int = 20,
) -> list[dict[str, Any]]:
    """Return the `count` most discriminative peaks according to `attribute_bins`, each grouped with its isotopes.

    Returns:
        Rows with ``mz`` (the apex of the lightest isotope), ``share`` (the fraction of the total attribution),
            ``higher_in`` (a class), ``fold`` (that class's mean intensity divided by the others'), ``from_mz`` and
            ``to_mz``.
    """
    attributions = attribute_bins(network, spectra, labels).mean(0)
    means = np.stack([spectra[labels == index, 0].mean(0).numpy() for index in range(len(classes))])
    mean = means.mean(0)
    apexes, starts, bounds = _segment_peaks(mean, bool(axis.peaks))
    contributions = np.add.reduceat(attributions, starts) / (np.abs(attributions.sum()) or 1)
    areas = np.add.reduceat(means, starts, axis=1)
    rows: list[dict[str, Any]] = []
    for group in _group_isotopes(axis, apexes, contributions, areas):
        total = areas[:, group].sum(1)
        other_mean = np.delete(total, total.argmax()).mean()
        heights = mean[apexes[group]]
        first = group[int((heights >= MIN_ISOTOPE_HEIGHT * heights.max()).argmax())]
        rows.append(
            {
                "mz": round(float(axis.centres[apexes[first]]), 4),
                "share": round(float(contributions[group].sum()), 4),
                "higher_in": classes[int(total.argmax())],
                "fold": round(float(total.max() / other_mean), 2) if other_mean > 0 else np.nan,
                "from_mz": round(float(axis.lower[bounds[0, group[0]]]), 4),
                "to_mz": round(float(axis.upper[bounds[1, group[-1]]]), 4),
            }
        )
    return sorted(rows, key=lambda row: -row["share"])[:count]


def pool_markers(tables: Sequence[Sequence[Mapping[str, Any]]], count: int = 20) -> list[dict[str, Any]]:
    """Merge the marker `tables` of several runs. ``share`` is the mean over all runs; ``runs`` counts the matches."""
    if len(tables) == 1:
        return list(map(dict, tables[0]))
    pooled: list[dict[str, Any]] = []
    rows = [(row, run) for run, table in enumerate(tables) for row in table]
    for row, run in sorted(rows, key=lambda pair: -pair[0]["share"]):
        overlapping = (marker for marker in pooled if marker["from_mz"] <= row["mz"] <= marker["to_mz"])
        if (match := next((marker for marker in overlapping if marker["higher_in"] == row["higher_in"]), None)) is None:
            pooled.append(match := {**row, "share": 0.0, "runs": set()})
        match["share"] += row["share"] / len(tables)
        match["runs"].add(run)
    pooled = [row | {"share": round(row["share"], 4), "runs": len(row["runs"])} for row in pooled]
    return sorted(pooled, key=lambda row: -row["share"])[:count]


def _segment_peaks(mean: np.ndarray, is_peak_list: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the bin indices of each peak's apex, of the minimum that starts its segment, and its bounds (2, peaks)."""
    from scipy import signal

    noise, window = np.median(np.abs(np.diff(mean))), max(51, len(mean) // 25)
    apexes, properties = signal.find_peaks(mean, prominence=4 * noise + 0.1 * mean.clip(0), wlen=window)
    if is_peak_list or not len(apexes):
        return np.arange(len(mean)), np.arange(len(mean)), np.tile(np.arange(len(mean)), (2, 1))
    starts = np.array([0, *(left + 1 + mean[left + 1 : right + 1].argmin() for left, right in pairwise(apexes))])
    bases = tuple(properties[key] for key in ("prominences", "left_bases", "right_bases"))
    bounds = np.round(signal.peak_widths(mean, apexes, 0.9, bases)[2:]).astype(int)
    return apexes, starts, bounds.clip(starts, np.append(starts[1:], len(mean)) - 1)


def _group_isotopes(
    axis: MassAxis, apexes: np.ndarray, contributions: np.ndarray, areas: np.ndarray
) -> list[list[int]]:
    """Group peaks that are one neutron apart and have similar `areas` (classes, peaks), by descending contribution."""
    mz, tolerance = axis.centres[apexes], np.minimum(0.25, 0.005 + 1.5 * (axis.upper - axis.lower)[apexes])
    contrast = (areas - areas.mean(0)) / (np.abs(areas).mean(0) + 1e-12)
    is_unassigned, groups = np.ones(len(apexes), bool), []
    for seed in np.argsort(-contributions)[:MAX_CANDIDATES].tolist():
        if not is_unassigned[seed]:
            continue
        group, is_unassigned[seed] = [seed], False
        is_similar = contrast[:, seed] @ contrast >= MIN_ISOTOPE_CONTRAST * contrast[:, seed] @ contrast[:, seed]
        for step in (-ISOTOPE_SPACING, ISOTOPE_SPACING):
            last = seed
            while len(group) < MAX_ISOTOPES:
                peak = int(np.abs(mz - mz[last] - step).argmin())
                if not (
                    is_unassigned[peak] and is_similar[peak] and abs(mz[peak] - mz[last] - step) <= tolerance[peak]
                ):
                    break
                group.append(peak)
                last, is_unassigned[peak] = peak, False
        groups.append(sorted(group))
    return groups
