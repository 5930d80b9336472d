"""The grid search that sets the slide CRF's weights and widths on validation slides."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from monai.config import NdarrayOrTensor

from monai_ext.data import InputError
from monai_ext.transforms.dense_crf import convert_value_errors
from monai_ext.transforms.metastasis.slide_crf import SlideCRF, SlideCRFSettings, SlideGraph, convert_to_grid

__all__ = ["ValidationGrid", "search_slide_crf"]

NO_CRF = {"smoothness_weight": 0.0, "low_weight": 0.0, "high_weight": 0.0}
DEFAULT_TRIALS = [
    {
        "sigma": sigma,
        "smoothness_weight": smoothness,
        "low_weight": weight,
        "high_weight": weight,
        "low_sigma": width,
        "high_sigma": width,
    }
    for sigma, smoothness, weight, width in itertools.product((1.0, 2.0, 4.0), (0.5, 2.0), (0.5, 2.0), (0.5, 1.0))
]


class ValidationGrid(NamedTuple):
    """The arguments of a `SlideCRF` call, and the (H, W) ground-truth tumor mask `truth`."""

    tumor: NdarrayOrTensor
    tissue: NdarrayOrTensor
    low: NdarrayOrTensor | None
    high: NdarrayOrTensor | None
    truth: NdarrayOrTensor


def search_slide_crf(
    grids: Sequence[ValidationGrid],
    settings: SlideCRFSettings | Mapping[str, Any] | None = None,
    candidates: Mapping[str, Sequence[Any]] | None = None,
    score: Callable[[list[np.ndarray]], float] | None = None,
) -> tuple[SlideCRFSettings, list[dict[str, Any]]]:
    """Return the settings with the highest score. The first trial disables the CRF, and a tie goes to the first trial.

    Args:
        grids: the validation slides.
        settings: the values of the fields that are not searched.
        candidates: values to try for fields of `SlideCRFSettings`, in every combination. By default 24 trials of the
            widths and weights, which treat both descriptors alike.
        score: a function of the refined (H, W) maps, in the order of `grids`. By default the Dice of the cells above
            the `threshold` of `settings`, pooled over the grids.

    Returns:
        The best settings, and for each trial a row with the fields that it set and its "score".
    """
    if not grids:
        raise InputError("slide CRF search: grids is empty; expected at least one validation grid")
    base = SlideCRF(settings).settings
    changes = [NO_CRF, *(DEFAULT_TRIALS if candidates is None else _expand_candidates(candidates))]
    trials = [SlideCRFSettings.from_dict({**base.to_dict(), **change}) for change in changes]
    graphs: dict[tuple[int, float], list[SlideGraph]] = {}
    score, rows = score or _create_dice_score(grids, base.threshold), []
    for change, trial in zip(changes, trials, strict=True):
        if (graph_key := (trial.features, trial.threshold)) not in graphs:
            graphs[graph_key] = [SlideGraph(grid.tumor, grid.tissue, grid.low, grid.high, trial) for grid in grids]
        value = float(score([graph.refine_tumor(trial) for graph in graphs[graph_key]]))
        if math.isnan(value):
            raise InputError(f"slide CRF search: the score is NaN for {change}")
        rows.append({**{name: getattr(trial, name) for name in change}, "score": value})
    return trials[int(np.argmax([row["score"] for row in rows]))], rows


def _expand_candidates(candidates: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    for name, values in candidates.items():
        if np.ndim(values) != 1 or not len(values):
            raise InputError(f"slide CRF search: candidates[{name!r}] must be a non-empty list, got {values!r}")
    return [dict(zip(candidates, row, strict=True)) for row in itertools.product(*candidates.values())]


def _create_dice_score(grids: Sequence[ValidationGrid], threshold: float) -> Callable[[list[np.ndarray]], float]:
    with convert_value_errors("slide CRF search"):
        masks = [convert_to_grid(grid.truth, "truth", tuple(grid.tumor.shape[-2:])) != 0 for grid in grids]
    annotated = np.concatenate([mask.ravel() for mask in masks])
    if not annotated.any():
        raise InputError("slide CRF search: no validation grid has tumor, so Dice is undefined")

    def compute_dice(maps: list[np.ndarray]) -> float:
        predicted = np.concatenate([(refined > threshold).ravel() for refined in maps])
        return 2 * (predicted & annotated).sum() / (predicted.sum() + annotated.sum())

    return compute_dice
