"""Voxel overlap, tip error and angle error of detected needles."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from scipy.optimize import linear_sum_assignment

from monai_ext.data.views.needle import get_affine_in_mm
from monai_ext.metrics.scoring import Scoring, Table, compute_defined_mean, safe_divide
from monai_ext.ops.needle.shape import BeamAxis, Needle, compute_view_frame, rasterize_needles

__all__ = ["NeedleScoring", "needle_errors", "voxel_scores"]

MIN_LENGTH_MM = 10.0
LENGTHS_MM = (0, 10, 20, 30, np.inf)
MAX_OFF_AXIS_MM, MAX_ANGLE = 2.0, 10.0
OVERLAP_SCORES = ("f1", "measured_f1", "network_f1", "network_precision", "network_recall", "precision", "recall")
ERROR_SCORES = ("tip_to_plane_mm", "tip_mm", "angle_degrees")
NEEDLE_COLUMNS = ("length_mm", "diameter_mm", "located", "reversed", *ERROR_SCORES)


def voxel_scores(pred: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Return ``f1``, ``precision``, ``recall`` and ``specificity`` of two boolean masks; NaN where a ratio is 0 / 0."""
    true_positives, predicted_count, target_count = (
        int(np.count_nonzero(mask)) for mask in (pred & truth, pred, truth)
    )
    return {
        "f1": safe_divide(2 * true_positives, predicted_count + target_count),
        "precision": safe_divide(true_positives, predicted_count),
        "recall": safe_divide(true_positives, target_count),
        "specificity": 1 - safe_divide(predicted_count - true_positives, truth.size - target_count),
    }


def needle_errors(found: Needle, truth: Needle, normal: np.ndarray) -> dict[str, float]:
    """Return the true tip's distance from the view plane with `normal` and from the detected tip, and the axis angle.

    ``located`` is 1 if `found` matches `truth`: the angle is under 10 degrees, the midpoint of one is within 2 mm of
    the other, and the tips are at the same end. ``reversed`` is 1 if only the last condition fails.
    """
    cosine = float(found.direction @ truth.direction)
    angle = float(np.degrees(np.arccos(min(abs(cosine), 1.0))))
    pairs = ((found, truth), (truth, found))
    distance = min(-first.depth(second.at(np.array(second.length / 2))) + first.diameter / 2 for first, second in pairs)
    is_same = angle < MAX_ANGLE and distance < MAX_OFF_AXIS_MM
    return {
        "located": float(is_same and cosine > 0),
        "reversed": float(is_same and cosine < 0),
        "tip_to_plane_mm": abs(float((truth.tip - found.tip) @ normal)),
        "tip_mm": float(np.linalg.norm(truth.tip - found.tip)),
        "angle_degrees": angle,
    }


def tabulate_needles(table: Table) -> Table:
    """Convert the per-volume `table` of `NeedleScoring` to a row per needle, which repeats its volume's ``f1``."""
    suffixes = ["", *(name.removeprefix("length_mm") for name in table if name.startswith("length_mm_"))]
    columns = {name: [table[name + suffix] for suffix in suffixes] for name in NEEDLE_COLUMNS if name in table}
    return {name: np.concatenate(parts) for name, parts in (columns | {"f1": [table["f1"]] * len(suffixes)}).items()}


class NeedleScoring(Scoring):
    """Score items with ``image``, ``label`` and ``targets`` from `LoadNeedleCase`, and the results of `FitNeedled`.

    A missed needle has an F1 of 0, and counts in the medians as an error larger than any other. Detections are
    assigned to the labeled needles one to one. The columns of a volume's second needle end in ``_2``, and so on.

    Args:
        beam_axis: voxel axis of the ultrasound beam. If given, the view plane contains the beam.
    """

    descriptions: ClassVar[Mapping[str, str]] = {  # type: ignore[misc]
        "f1": "Voxel F1 of the output mask (the fitted cylinder), averaged over the volumes with a needle",
        "measured_f1": "Voxel F1 with the measured diameter, before rounding to a known diameter",
        "network_f1": "Voxel F1 of the probabilities thresholded at 0.5 in the whole volume, before the final fit",
        "network_precision": "Precision of the thresholded probabilities",
        "network_recall": "Recall of the thresholded probabilities",
        "precision": "Fraction of the output mask that is needle, in volumes with a true and a detected needle",
        "recall": "Fraction of the needle that the output mask covers",
        "specificity": "Fraction of the background outside the output mask",
        "found": "Fraction of the needles of at least 10 mm that are detected within 2 mm and 10 degrees",
        "reversed": "Fraction of those needles that count as missed because the tip and the entry are swapped",
        "false_alarms": "Fraction of the needle-free volumes with a false positive",
        "extra_needles": "Mean number of detections that match no labeled needle, in the volumes with a needle",
        "tip_to_plane_mm": "Median distance from the true tip to the view plane, for needles of at least 10 mm",
        "tip_mm": "Median distance from the true tip to the detected tip, for needles of at least 10 mm",
        "tip_90_mm": "90th percentile of the tip error of the detected needles",
        "angle_degrees": "Median angle between the true and the detected axis, for needles of at least 10 mm",
    }

    def __init__(self, beam_axis: BeamAxis = None) -> None:
        self.beam_axis = beam_axis

    def case(self, item: Mapping[str, Any]) -> dict[str, float]:
        label, mask, probabilities = (item[key].cpu().numpy()[0] for key in ("label", "pred", "probabilities"))
        targets, detections, affine = item["targets"], item["all_needles"][0], get_affine_in_mm(item["image"])
        matches = self._match_needles(detections, targets, affine)
        row = dict(matches[0]) if matches else dict.fromkeys(NEEDLE_COLUMNS, np.nan)
        row |= {"reported": float(len(detections)), "confidence": item["confidences"][0]}
        row["extra_needles"] = len(detections) - sum(match["located"] + match["reversed"] for match in matches)
        row |= voxel_scores(mask > 0, label > 0)
        network_scores = voxel_scores(probabilities > 0.5, label > 0)
        row |= {f"network_{name}": network_scores[name] for name in ("f1", "precision", "recall")}
        measured_mask = rasterize_needles(item["all_measured"][0], mask.shape, affine)
        row["measured_f1"] = voxel_scores(measured_mask > 0, label > 0)["f1"]
        if not targets:
            row |= dict.fromkeys((*OVERLAP_SCORES, "extra_needles"), np.nan)
        for number, match in enumerate(matches[1:], 2):
            row |= {f"{name}_{number}": value for name, value in match.items()}
        return row

    def _match_needles(
        self, detections: Sequence[Needle], targets: Sequence[Needle], affine: np.ndarray
    ) -> list[dict[str, float]]:
        """Return the size of each of `targets`, and the errors of the detection that is assigned to it."""
        missed = {"located": 0.0, "reversed": 0.0, **dict.fromkeys(ERROR_SCORES, np.nan)}
        matches = [{"length_mm": target.length, "diameter_mm": target.diameter} | missed for target in targets]
        normals = [compute_view_frame(detection, affine, self.beam_axis)[2] for detection in detections]
        errors = [
            [needle_errors(detection, target, normal) for detection, normal in zip(detections, normals, strict=True)]
            for target in targets
        ]
        # The number of matches takes precedence, then their tip errors, then the tip errors of the other pairs.
        gains = [
            (2 * pair["located"] + pair["reversed"] + 1e-3) * (1 - 1e-4 * pair["tip_mm"])
            for pairs in errors
            for pair in pairs
        ]
        assignment = linear_sum_assignment(np.reshape(gains, (len(targets), len(detections))), maximize=True)
        for target_index, detection_index in zip(*assignment, strict=True):
            matches[target_index] |= errors[target_index][detection_index]
        return matches

    def summary(self, table: Table) -> dict[str, float]:
        scores = {name: compute_defined_mean(table[name]) for name in (*OVERLAP_SCORES, "specificity")}
        scores["false_alarms"] = compute_defined_mean(table["reported"][np.isnan(table["length_mm"])] > 0)
        scores["extra_needles"] = compute_defined_mean(table["extra_needles"])
        needles = tabulate_needles(table)
        return scores | _summarize_localization(needles, needles["length_mm"] >= MIN_LENGTH_MM)

    def tables(self, table: Table) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        rows, table = [], tabulate_needles(table)
        for low, high in pairwise(LENGTHS_MM):
            if (selected := (table["length_mm"] >= low) & (table["length_mm"] < high)).any():
                name = f"{low} to {high}" if high < np.inf else f"{low} or more"
                group_scores = {
                    "length_mm": name,
                    "needles": int(selected.sum()),
                    "f1": compute_defined_mean(table["f1"][selected]),
                }
                rows.append(group_scores | _summarize_localization(table, selected))
        return {"Lengths": rows} if rows else {}


def _summarize_localization(table: Table, selected: np.ndarray) -> dict[str, float]:
    """Summarize the `selected` rows. A median is NaN if at least half of their needles are missed."""
    scores = {
        "found": compute_defined_mean(table["located"][selected]),
        "reversed": compute_defined_mean(table["reversed"][selected]),
    }
    for name in ERROR_SCORES:
        errors = np.where(table["located"][selected] > 0, table[name][selected], np.inf)
        median = float(np.median(errors)) if len(errors) else np.inf
        scores[name] = median if median < np.inf else np.nan
    tips = table["tip_mm"][selected & (table["located"] > 0)]
    return scores | {"tip_90_mm": float(np.percentile(tips, 90)) if len(tips) else np.nan}
