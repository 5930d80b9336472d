"""The scores of the two tooth bundles."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from monai_ext.data.readers.teeth.labels import JawLabels
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.views.teeth import compute_label_alignment
from monai_ext.data.views.tooth_measurements import measure_jaw
from monai_ext.data.writers.teeth import FoundTeeth
from monai_ext.metrics.scoring import Scoring, Table, compute_defined_mean
from monai_ext.metrics.teeth.boundary import compute_boundary_iou
from monai_ext.metrics.teeth.challenge import compute_challenge_scores
from monai_ext.metrics.teeth.overlap import box_average_precision, tooth_scores
from monai_ext.networks.teeth.boxes import compute_box_iou
from monai_ext.ops.points.rigid import transform_points
from monai_ext.ops.teeth.arch import FDI, compute_tooth_boxes, convert_to_tooth_indices

__all__ = ["TeethScoring"]

PER_TOOTH_SCORES = ("tooth_iou", "identification", "numbered_iou", "centre_error", "segmentation", "boundary_iou")


class TeethScoring(Scoring):
    """Score ``pred`` against ``label`` per vertex. A missed tooth lowers every score.

    Args:
        headline: the name of the score that is listed first and ranks checkpoints.
        scale: millimeters per unit of the mesh files.
    """

    descriptions: ClassVar[Mapping[str, str]] = {  # type: ignore[misc]
        "tooth_iou": "IoU of each labeled tooth with its matched prediction, regardless of FDI number; 0 if missed",
        "identification": "Labeled teeth whose match has the same FDI number and a center within half their size",
        "miou": "IoU by FDI number, over the gingiva and every labeled or predicted number; mean over jaws",
        "numbered_iou": "IoU of each labeled tooth with the vertices predicted as its FDI number",
        "precision": "By FDI number, over the gingiva and every labeled or predicted number; mean over jaws",
        "recall": "By FDI number, over the gingiva and the labeled teeth; mean over jaws",
        "localisation": "exp(-e), for the mean distance e between matched centers in tooth sizes; 5 if missed",
        "segmentation": "F1 of each labeled tooth with its match; 0 if missed",
        "boundary_iou": "IoU of each labeled tooth with its match, within 0.5 mm of their borders; 0 if missed",
        "width_error_mm": "Error in the mesiodistal width of correctly numbered teeth; median of the jaws' medians",
        "challenge_tla": "Localization score of 3DTeethSeg'22, as its script computes it; mean over jaws",
        "challenge_tsa": "Segmentation score of 3DTeethSeg'22, as its script computes it; mean over jaws",
        "challenge_tir": "Identification score of 3DTeethSeg'22, as its script computes it; mean over jaws",
        "box_ap_25": "Average precision of the boxes at IoU 0.25; mean over jaws",
        "box_ap_50": "Average precision of the boxes at IoU 0.5; mean over jaws",
        "gingiva_accuracy": "Vertices correctly classified as tooth or gingiva; mean over jaws",
        "jaw_accuracy": "Jaws correctly classified as upper or lower",
        "missed_teeth": "Labeled teeth without a match of IoU 0.25, per jaw",
        "false_teeth": "Predicted teeth without a match of IoU 0.25, per jaw",
    }

    def __init__(self, headline: str = "tooth_iou", scale: float = 1.0) -> None:
        self.headline, self.scale = headline, scale

    def case(self, item: Mapping[str, Any]) -> dict[str, float]:
        mesh, target, prediction = item["mesh"], item["label"], item["pred"]
        scores = tooth_scores(mesh.vertices, target.vertices, prediction.labels)
        scores |= compute_challenge_scores(mesh.vertices * self.scale, target.vertices, prediction.labels)
        scores["boundary_iou"] = compute_boundary_iou(mesh, target.vertices, prediction.labels, self.scale)
        scores["width_error_mm"] = _compute_width_error(
            mesh, target.vertices, prediction.labels, target.jaw, self.scale
        )
        vertices, target_pose = compute_label_alignment(mesh, target, self.scale)
        overlaps, confidence = _compare_boxes(vertices, target_pose, target.vertices, prediction)
        precisions = {f"box_ap_{iou}": box_average_precision(overlaps, confidence, iou / 100) for iou in (25, 50)}
        return scores | precisions | {"jaw_accuracy": float(prediction.jaw == target.jaw)}

    def summary(self, table: Table) -> dict[str, float]:
        scores = {name: compute_defined_mean(table[name]) for name in self.descriptions if name in table}
        scores |= {name: float(np.average(table[name], weights=table["teeth"])) for name in PER_TOOTH_SCORES}
        scores["localisation"] = float(np.exp(-scores["centre_error"]))
        width_errors = np.asarray(table["width_error_mm"], float)
        if np.isfinite(width_errors).any():
            scores["width_error_mm"] = float(np.nanmedian(width_errors))
        return {name: scores[name] for name in (self.headline, *self.descriptions)}

    def rank(self, summary: Mapping[str, float]) -> float:
        """Return the headline score plus ``miou``, which penalizes wrong numbers and false positives."""
        return summary[self.headline] + summary["miou"]


def _compute_width_error(mesh: Mesh, target: np.ndarray, labels: np.ndarray, jaw: str, scale: float) -> float:
    """Return the median absolute difference in width of the teeth that both have, or NaN if there are none."""
    expected, actual = (
        {tooth["fdi"]: tooth["width_mm"] for tooth in measure_jaw(mesh, JawLabels(values, jaw), scale).teeth}
        for values in (target, labels)
    )
    errors = [abs(actual[number] - expected[number]) for number in expected.keys() & actual.keys()]
    return float(np.median(errors)) if errors else np.nan


def _compare_boxes(
    vertices: torch.Tensor, target_pose: torch.Tensor, target: np.ndarray, prediction: FoundTeeth
) -> tuple[np.ndarray, np.ndarray]:
    """Return the IoU (predicted, target) of the boxes, and the confidence of each predicted box.

    A detector's boxes are compared in its predicted pose. Otherwise the masks' boxes are compared in `target_pose`.
    """
    aligned = transform_points(vertices, target_pose if prediction.pose is None else torch.from_numpy(prediction.pose))
    tooth_indices, boxes = compute_tooth_boxes(
        aligned, torch.from_numpy(convert_to_tooth_indices(prediction.labels) * (target >= 0))
    )
    numbers = FDI[int(prediction.jaw == "upper"), tooth_indices.numpy()].tolist()
    if not numbers:
        return np.zeros((0, 1)), np.zeros(0)
    if prediction.boxes is not None:
        boxes = torch.from_numpy(np.stack([prediction.boxes[number] for number in numbers]))
    overlaps = compute_box_iou(
        boxes, compute_tooth_boxes(aligned, torch.from_numpy(convert_to_tooth_indices(target)))[1]
    )
    return overlaps.numpy(), np.array([prediction.confidence[number] for number in numbers])
