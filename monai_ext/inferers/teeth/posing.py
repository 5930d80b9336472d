"""Alignment and query evaluation, shared by both tooth inferers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.sampling import Cloud
from monai_ext.ops.teeth.arch import JAWS, is_in_crown_region
from monai_ext.ops.teeth.quadrants import QuadrantConfidence, get_side, move_to_opposite_side, select_quadrant
from monai_ext.ops.teeth.top_view import compute_normal_sign
from monai_ext.utils.errors import InputError

QUERY_CHUNK_SIZE = 16_384
MIN_POINTS = 50
VOXEL_MM = 0.4
MIN_FLAT_NORMAL_LENGTH = 0.8  # a voxel with a shorter mean normal is curved
MIN_POSE_TRAINING_STEPS = 1000  # with fewer steps, the fit is low even for valid scans
MAX_TYPICAL_WIDTH_MM = 90.0
DOWNSCALE_FACTOR = 0.65
MIN_CONFIDENT_FIT = 550.0  # mm² of inlier crown area; a whole arch has about 1,000


@dataclass
class AlignedJaw:
    """A scan in the arch frame, with outward normals.

    Attributes:
        surface: the surface samples in the crown region.
        queries: all query points.
        pose: the 4x4 transform from the input to the arch frame.
        fit: see `FoundTeeth`.
        jaw: the jaw, if it was given or follows from the given side.
        is_one_sided: whether the scan lies mostly on one side of the midline.
        confidence: the confidence in the selection among several poses.
    """

    surface: Cloud
    queries: Cloud
    pose: Tensor
    fit: float
    jaw: str | None = None
    is_one_sided: bool = False
    confidence: QuadrantConfidence = field(default_factory=QuadrantConfidence)

    @classmethod
    def from_image(cls, image: Tensor, network: Any, jaw: str | None = None, side: str | None = None) -> Self:
        """Align `image` (7, N) from `LoadJawd` with a tooth `network`. If that is None, `image` is already aligned.

        A known `jaw` or `side` excludes the poses that contradict it. `side` is ignored for a two-sided scan.
        """
        cloud = Cloud.from_rows(image.T)
        surface = cloud[cloud.area > 0]
        poses, fit = ([torch.eye(4).to(image)], math.inf) if network is None else _estimate_pose(surface, network)
        pose, confidence = poses[0], QuadrantConfidence()
        if len(poses) > 1:
            pose, confidence = _select_pose(surface, poses, network, jaw, side)
        crowns, sign = _extract_crown_surface(surface, pose)
        mean_x = _compute_mean_x(crowns)
        is_one_sided = get_side(mean_x, 0) is not None
        if is_one_sided and side is not None:
            implied_jaw = JAWS[get_side(mean_x, 1) == side]
            if jaw not in (None, implied_jaw):
                raise InputError(
                    f"jaw={jaw} contradicts side={side}: the scan's shape fits the {implied_jaw} jaw on that side, or "
                    f"the other side of the {jaw} jaw; correct either setting, or check whether the scan is mirrored"
                )
            jaw = implied_jaw
        queries = cloud[cloud.area == 0].moved(pose)
        queries = replace(queries, normal=sign * queries.normal)
        return cls(crowns, queries, pose, fit, jaw, is_one_sided, confidence)


def _select_pose(
    surface: Cloud, poses: list[Tensor], network: Any, jaw: str | None, side: str | None
) -> tuple[Tensor, QuadrantConfidence]:
    """Return the pose under which `network` numbers the most crown area, and the confidence in its quadrant."""
    evidence, mean_xs = _score_poses(surface, poses, network)
    # A two-sided scan has no side, and its wrong poses often have one, so the first selection ignores `side`.
    index, confidence = select_quadrant(evidence, mean_xs, jaw)
    if side is None or get_side(mean_xs[index], 0) is None:
        return poses[index], confidence
    # The pose network may have proposed only the other side.
    opposite_poses = [move_to_opposite_side(surface.moved(pose).pos) @ pose for pose in poses]
    opposite_evidence, opposite_xs = _score_poses(surface, opposite_poses, network)
    index, confidence = select_quadrant(np.r_[evidence, opposite_evidence], np.r_[mean_xs, opposite_xs], jaw, side)
    return [*poses, *opposite_poses][index], confidence


def _score_poses(surface: Cloud, poses: list[Tensor], network: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the `evidence` and the `mean_xs` of `select_quadrant`."""
    crowns = [_extract_crown_surface(surface, pose)[0] for pose in poses]
    evidence = np.array([_compute_evidence(candidate, network) for candidate in crowns])
    return evidence, np.array(list(map(_compute_mean_x, crowns)))


def _extract_crown_surface(surface: Cloud, pose: Tensor) -> tuple[Cloud, int]:
    """Return the crown region of `surface` under `pose` with outward normals, and the sign applied to the normals."""
    aligned = surface.moved(pose)
    sign = compute_normal_sign(aligned.pos, aligned.normal)
    return replace(aligned, normal=sign * aligned.normal)[is_in_crown_region(aligned.pos)], sign


@torch.no_grad()
def _estimate_pose(surface: Cloud, network: Any) -> tuple[list[Tensor], float]:
    """Return the candidate poses of `surface`, and `FoundTeeth.fit`."""
    if network.pose.steps < MIN_POSE_TRAINING_STEPS:
        return [network.pose.find(surface)[0]], math.inf
    poses, fit = network.pose.find_candidates(surface)
    # An upscaled jaw has the width of a large model, but fits better after downscaling.
    downscaled = replace(surface, pos=DOWNSCALE_FACTOR * surface.pos)
    width = np.ptp(surface.moved(poses[0]).pos[:, 0].cpu().numpy())
    is_upscaled = width > MAX_TYPICAL_WIDTH_MM and network.pose.find(downscaled)[1] > max(MIN_CONFIDENT_FIT, 1.15 * fit)
    return poses if getattr(network, "point_hints", True) else poses[:1], 0.0 if is_upscaled else fit


@torch.no_grad()
def _compute_evidence(crowns: Cloud, network: Any) -> list[float]:
    """Return the evidence that `crowns` is a lower, and an upper jaw; the larger is the confidently numbered area."""
    if len(crowns) < MIN_POINTS:
        return [0.0, 0.0]
    points = crowns.resampled(network.backbone.spacing)
    probabilities = network.predict_teeth(points.rows().T[None])[0].unflatten(0, (2, -1)).amax(1)
    areas = probabilities @ points.area
    return (probabilities.amax(0) @ points.area * areas / areas.max().clamp_min(1e-9)).tolist()


def _compute_mean_x(crowns: Cloud) -> float:
    return float(crowns.pos[:, 0] @ crowns.area / crowns.area.sum().clamp_min(1e-9))


def normalize_normals(cloud: Cloud) -> Cloud:
    """Return `cloud` with unit normals, as queries have."""
    return replace(cloud, normal=torch.nn.functional.normalize(cloud.normal, dim=1))


def predict_with_refinement(
    predict: Callable[[Cloud], Tensor], queries: Cloud, to_labels: Callable[[Tensor], Tensor] = lambda rows: rows
) -> Tensor:
    """Evaluate `predict` on `queries`; dense queries share one result per voxel except near label boundaries.

    `to_labels` converts the rows that `predict` returns to one label each.
    """
    voxels, parent = queries.thinned(VOXEL_MM)
    if 2 * len(voxels) > len(queries):
        return predict(queries)
    rows = predict(normalize_normals(voxels))
    neighbor_labels = to_labels(rows)[nearest_neighbours(voxels.pos, voxels.pos, 7)[1]]
    is_border = (neighbor_labels != neighbor_labels[:, :1]).any(1)
    needs_refinement = (is_border | (voxels.normal.norm(dim=1) < MIN_FLAT_NORMAL_LENGTH))[parent]
    rows = rows[parent]
    if needs_refinement.any():
        rows[needs_refinement] = predict(queries[needs_refinement])
    return rows


def predict_in_chunks(predict: Callable[[Cloud], Tensor], queries: Cloud) -> Tensor:
    """Evaluate `predict` on `queries` in chunks of `QUERY_CHUNK_SIZE`, to bound memory use."""
    starts = range(0, len(queries), QUERY_CHUNK_SIZE)
    return torch.cat([predict(queries[start : start + QUERY_CHUNK_SIZE]) for start in starts])
