"""Statistical priors on tooth positions, and the tooth numbering that uses them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor, nn

from monai_ext.ops.teeth.arch import (
    CROWN_WIDTHS,
    JAWS,
    TEETH_PER_JAW,
    compute_arc_positions,
    evaluate_arch_curve,
    project_onto_arch,
)
from monai_ext.ops.teeth.numbering import best_rising_assignment, compute_assignment_marginals

__all__ = ["ArchPriors"]

TEMPLATE_WEIGHT = 2  # pseudo-count of the template arch, in training jaws
DROP_COST = 14.0  # nats, for leaving a detection with confidence 1 unnumbered
MIN_JAW_LOG_RATIO = 1.0  # nats per tooth
TEMPERATURE = 2.0  # divides the costs for the posterior, because their terms are not independent
SHAPE_WEIGHT = 0.3  # weight of the box prior when combined with network scores, which are correlated with it


class ToothNumbering(NamedTuple):
    """The result of `ArchPriors.assign_numbers`."""

    upper: int
    tooth_indices: np.ndarray  # (T,); 0 for an unassigned box
    probabilities: np.ndarray  # (T,), of each tooth index, given the jaw
    jaw_probability: float  # from the boxes and scores alone, even if the jaw is given


class ArchPriors(nn.Module):
    """Priors by jaw and tooth index: the box's mean and std, those of the distance to the next, and the missing rate.

    They are initialized from the template arch, and are stored in the state dict.
    """

    box_mean: Tensor
    box_spread: Tensor
    step_mean: Tensor
    step_spread: Tensor
    missing: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, value in _estimate_priors([]).items():
            self.register_buffer(name, value)

    def fit(self, jaws: Iterable[Mapping]) -> None:
        """Estimate the priors from cases whose ``facts`` have ``upper``, ``slots`` (tooth indices) and ``boxes``."""
        self.load_state_dict(_estimate_priors([jaw["facts"] for jaw in jaws]))

    def number(
        self, boxes: np.ndarray, confidence: np.ndarray, scores: np.ndarray | None = None, jaw: str | None = None
    ) -> tuple[int, np.ndarray]:
        """Return the more likely jaw (1 for upper) and each box's tooth index, or 0 for an unassigned box.

        Tooth indices increase strictly along the arch, and may skip missing teeth.

        Args:
            boxes: (T, 6), centers and sizes in the arch frame.
            confidence: (T,), the confidence from 0 to 1 that each box is a tooth.
            scores: (T, 2, 16), a network's probabilities by jaw and tooth index.
            jaw: ``upper`` or ``lower``, if it is known.
        """
        numbering = self.assign_numbers(boxes, confidence, scores, jaw)
        return numbering.upper, numbering.tooth_indices

    def assign_numbers(
        self, boxes: np.ndarray, confidence: np.ndarray, scores: np.ndarray | None = None, jaw: str | None = None
    ) -> ToothNumbering:
        """Number the boxes as `number` does, and compute the posterior probabilities over all valid numberings."""
        order = np.argsort(project_onto_arch(boxes[:, :3])[0], kind="stable")
        boxes, candidate_jaws = boxes[order], [0, 1] if jaw is None else [JAWS.index(jaw)]
        jaw_log_ratio = 0.0 if scores is None else float(np.log(scores.sum(2) + 1e-3).mean(0) @ [-1, 1])
        if jaw is None and abs(jaw_log_ratio) > MIN_JAW_LOG_RATIO:  # the priors classify large jaws as upper
            candidate_jaws = [int(jaw_log_ratio > 0)]
        mean, std = (value.cpu().numpy()[candidate_jaws] for value in (self.box_mean, self.box_spread))
        unary_costs = (_compute_student_cost((boxes[:, None, None] - mean) / std) + np.log(std)).sum(3)
        if scores is not None:
            sorted_scores = scores[order][:, candidate_jaws]
            probabilities = sorted_scores / sorted_scores.sum((1, 2), keepdims=True).clip(1e-12)
            unary_costs = SHAPE_WEIGHT * unary_costs - np.log(probabilities + 1e-3)
        unary_costs -= unary_costs.min((1, 2), keepdims=True)
        drop_costs = DROP_COST * confidence[order]
        costs = [
            (unary_costs[:, index], self._compute_pair_costs(boxes, upper), drop_costs)
            for index, upper in enumerate(candidate_jaws)
        ]
        solutions = [best_rising_assignment(*terms) for terms in costs]
        best = int(np.argmin([cost for _, cost in solutions]))
        upper, positions = candidate_jaws[best], solutions[best][0]
        marginals = compute_assignment_marginals(*(term / TEMPERATURE for term in costs[best]))
        probabilities = marginals[np.arange(len(boxes)), positions] * (positions >= 0)
        if scores is None and jaw is not None:
            unconstrained = self.assign_numbers(boxes, confidence[order])
            jaw_logit = logit(unconstrained.jaw_probability) * (1 if unconstrained.upper == upper else -1)
        elif scores is None:
            jaw_logit = (solutions[1 - best][1] - solutions[best][1]) / TEMPERATURE
        else:  # the teeth's scores are correlated, so the evidence grows more slowly than their number
            jaw_logit = (2 * upper - 1) * jaw_log_ratio * np.sqrt(len(boxes))
        inverse = order.argsort()
        return ToothNumbering(upper, positions[inverse] + 1, probabilities[inverse], float(expit(jaw_logit)))

    def _compute_pair_costs(self, boxes: np.ndarray, upper: int) -> np.ndarray:
        """Return the cost (T, T, 16, 16) of assigning two tooth indices to two boxes with no tooth between them."""
        prior = {name: value[upper].cpu().numpy() for name, value in self.named_buffers()}
        first, second = np.ogrid[:TEETH_PER_JAW, :TEETH_PER_JAW]
        steps, std = np.pad(prior["step_mean"], (0, 1), "edge"), np.pad(prior["step_spread"], (0, 1), "edge")
        # The gap left by missing teeth may be fully open, closed by the adjacent teeth, or partly closed.
        min_distance = (steps[first] + steps[second - 1]) / 2
        mean_distance = np.linalg.norm(prior["box_mean"][first, :2] - prior["box_mean"][second, :2], axis=2)
        max_distance = np.where(second > first + 1, np.maximum(mean_distance, min_distance), min_distance)
        distance = np.linalg.norm(boxes[:, None, :2] - boxes[:, :2], axis=2)[..., None, None]
        gap_std = std[first] * np.sqrt((second - first).clip(1))
        deviations = (distance - distance.clip(min_distance, max_distance)) / gap_std
        skip_costs = np.r_[0, -np.log(prior["missing"]).cumsum()]
        return _compute_student_cost(deviations) + np.minimum(skip_costs[second] - skip_costs[first + 1], 6)


def _compute_student_cost(deviations: np.ndarray) -> np.ndarray:
    """Return the negative log-likelihood of Student's t with 4 degrees of freedom; crowded teeth are outliers."""
    return 2.5 * np.log1p(deviations**2 / 4)


def _estimate_priors(jaws: list[Mapping]) -> dict[str, Tensor]:
    widths = np.r_[CROWN_WIDTHS[::-1], CROWN_WIDTHS]
    centers = evaluate_arch_curve(compute_arc_positions())
    template = np.c_[centers, np.zeros(TEETH_PER_JAW), widths + 1, widths + 1, np.full(TEETH_PER_JAW, 7.5)]
    by_jaw = []
    for upper in (False, True):
        selected_jaws = [jaw for jaw in jaws if jaw["upper"] == upper]
        boxes = np.full((len(selected_jaws), TEETH_PER_JAW, 6), np.nan)
        for row, jaw in zip(boxes, selected_jaws, strict=True):
            row[np.asarray(jaw["slots"]) - 1] = jaw["boxes"]
        boxes = np.concatenate([boxes, boxes[:, ::-1] * [-1, 1, 1, 1, 1, 1]])  # left-right symmetry
        box_mean, box_std = _estimate_moments(boxes, template, 2.0)
        steps = np.linalg.norm(np.diff(boxes[..., :2], axis=1), axis=2)
        step_mean, step_std = _estimate_moments(steps, np.diff(compute_arc_positions()), 1.5)
        missing = (np.isnan(boxes[..., 0]).sum(0) + 0.1 * TEMPLATE_WEIGHT) / (len(boxes) + TEMPLATE_WEIGHT)
        by_jaw.append([box_mean, box_std, step_mean, step_std, missing.clip(0.03, 0.5)])
    names = ("box_mean", "box_spread", "step_mean", "step_spread", "missing")
    return {name: torch.tensor(np.stack(pair)).float() for name, *pair in zip(names, *by_jaw, strict=True)}


def _estimate_moments(values: np.ndarray, template: np.ndarray, template_std: float) -> tuple[np.ndarray, np.ndarray]:
    count = np.isfinite(values).sum(0) + TEMPLATE_WEIGHT
    mean = (np.nansum(values, 0) + TEMPLATE_WEIGHT * template) / count
    return mean, np.sqrt((np.nansum((values - mean) ** 2, 0) + TEMPLATE_WEIGHT * template_std**2) / count)
