"""Whole-jaw inference with Mask-MCNet."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from torch import Tensor

from monai_ext.data.readers.teeth.labels import check_jaw
from monai_ext.data.writers.teeth import FoundTeeth
from monai_ext.inferers.teeth.posing import (
    MIN_POINTS,
    AlignedJaw,
    normalize_normals,
    predict_in_chunks,
    predict_with_refinement,
)
from monai_ext.networks.points.backbones import Encoding
from monai_ext.networks.teeth.boxes import apply_residuals
from monai_ext.networks.teeth.mask_mcnet import MaskMCNet
from monai_ext.networks.teeth.masks import Context, find_points_in_boxes
from monai_ext.ops.points.clustering import cluster_by_density
from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.sampling import Cloud
from monai_ext.ops.teeth.arch import FDI, JAWS, MIRROR, TEETH_PER_JAW, project_onto_arch
from monai_ext.ops.teeth.quadrants import check_side

__all__ = ["MaskMCNetInferer"]

MAX_ALIGNED_VALUES = 2**23  # elements per chunk of ROI-aligned features
PATCH_OVERLAP = 6.0  # mm on either side
MAX_CANDIDATES = 32
MIN_VOTES = 3
MIN_CROWN_AREA = 6.0  # mm²
MIN_MASK_CONFIDENCE = 0.97


@dataclass
class _View:
    """The encoding of one patch of the arch, optionally mirrored. It handles the boxes within `arc_range`."""

    encoding: Encoding
    arc_range: tuple[float, float]
    mirrored: bool

    def select_boxes(self, boxes: Tensor) -> Tensor:
        arc_positions = torch.from_numpy(project_onto_arch(boxes[:, :3].cpu().numpy())[0]).to(boxes.device)
        return ((arc_positions >= self.arc_range[0]) & (arc_positions < self.arc_range[1])).nonzero()[:, 0]

    def mirror_boxes(self, boxes: Tensor) -> Tensor:
        return boxes * boxes.new_tensor([-1, 1, 1, 1, 1, 1]) if self.mirrored else boxes


class MaskMCNetInferer(Inferer):
    """Align a scan, detect and number its teeth, and label every query. Returns one `FoundTeeth` per input.

    Anchors are scored and regressed, then clustered by DBSCAN into one box per tooth. Unlike in the thesis, boxes are
    scored again after regression, and the less confident of two boxes with mostly the same mask is dropped.

    Args:
        jaw: ``upper`` or ``lower``, to override the predicted jaw.
        find_pose: estimate the pose. If False, the inputs must already be in the arch frame.
        patches: the number of overlapping arch segments that the backbone processes separately.
        mirror: average with the prediction for the mirrored scan.
        regressions: the number of box regression iterations.
        min_iou: the minimum predicted IoU of an anchor, and of a regressed box.
        cluster_mm: the DBSCAN radius, in mm.
        skip_sure: a query takes the label of the surrounding surface points if they all predict it confidently, and
            dense queries are predicted individually only near label boundaries.
        anchor_stride: only every `anchor_stride`-th grid node along each axis has anchors.
        max_anchors: the maximum number of anchors per patch that are regressed, by descending score.
        side: ``left`` or ``right``, the patient's side that a partial scan shows. Ignored for a scan of both sides.
    """

    def __init__(
        self,
        jaw: str | None = None,
        find_pose: bool = True,
        patches: int = 1,
        mirror: bool = True,
        regressions: int = 2,
        min_iou: tuple[float, float] = (0.2, 0.4),
        cluster_mm: float = 0.8,
        skip_sure: bool = True,
        anchor_stride: int = 1,
        max_anchors: int | None = None,
        side: str | None = None,
    ) -> None:
        self.jaw, self.find_pose, self.patches, self.mirror = check_jaw(jaw), find_pose, patches, mirror
        self.regressions, self.min_iou, self.cluster_mm, self.skip_sure = regressions, min_iou, cluster_mm, skip_sure
        self.anchor_stride, self.max_anchors, self.side = anchor_stride, max_anchors, check_side(side)

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> list[FoundTeeth]:
        pose_model = network if self.find_pose else None
        jaws = (AlignedJaw.from_image(image, pose_model, self.jaw, self.side) for image in inputs)
        return [self._label_jaw(jaw, network) for jaw in jaws]

    def _label_jaw(self, jaw: AlignedJaw, network: MaskMCNet) -> FoundTeeth:
        pose = jaw.pose.cpu().numpy()
        empty_result = FoundTeeth(np.zeros(len(jaw.queries), np.int64), self.jaw, {}, {}, pose)
        views = list(self._encode_views(jaw.surface, network))
        if not views:
            return empty_result
        detections = [self._detect_boxes(view, network) for view in views]
        boxes, confidence = self._cluster_boxes(*map(torch.cat, zip(*detections, strict=True)))
        if not len(boxes):
            return empty_result
        points = normalize_normals(jaw.surface.resampled(network.backbone.spacing))
        predictions = predict_in_chunks(_MaskPredictor(network, views, boxes), points)
        masks, index_probabilities = predictions[:, : len(boxes)], predictions[:, len(boxes) :]
        kept = _suppress_duplicate_masks(masks > 0.5, points.area)
        if not len(kept):
            return empty_result
        weights = (masks[:, kept] > 0.5).T * points.area
        index_probabilities = weights @ index_probabilities / weights.sum(1, keepdim=True)
        scores = index_probabilities.view(-1, 2, TEETH_PER_JAW).cpu().numpy() if network.point_hints else None
        upper, tooth_indices, probabilities, jaw_probability = network.priors.assign_numbers(
            boxes[kept].cpu().numpy(), confidence[kept].cpu().numpy(), scores, jaw.jaw
        )
        quadrant = jaw.confidence.limit(jaw_probability, jaw.is_one_sided, is_given=jaw.jaw is not None)
        kept, numbers = kept[torch.from_numpy(tooth_indices > 0)], FDI[upper, tooth_indices[tooth_indices > 0]]
        if not len(kept):
            return empty_result
        predict = partial(self._label_queries, points, masks[:, kept], _MaskPredictor(network, views, boxes[kept]))
        if self.skip_sure:
            predict = partial(predict_with_refinement, predict, to_labels=lambda rows: rows[:, 0])
        rows = predict(jaw.queries).cpu().numpy()
        labels, alternatives = np.r_[0, numbers][rows[:, :2].T.astype(np.int64)]
        return FoundTeeth(
            labels,
            JAWS[upper],
            dict(zip(numbers.tolist(), confidence[kept].tolist(), strict=True)),
            dict(zip(numbers.tolist(), boxes[kept].cpu().numpy(), strict=True)),
            pose,
            jaw.fit,
            dict(zip(numbers.tolist(), (quadrant.both * probabilities[tooth_indices > 0]).tolist(), strict=True)),
            quadrant.ambiguous,
            alternatives,
            rows[:, 2],
            quadrant.contradicts_settings,
        )

    def _encode_views(self, surface: Cloud, network: MaskMCNet) -> Iterator[_View]:
        if len(surface) < MIN_POINTS:
            return
        arc_ranges, patches = [(-np.inf, np.inf)], [surface]
        if self.patches > 1:
            arcs = torch.from_numpy(project_onto_arch(surface.pos.cpu().numpy())[0]).to(surface.pos)
            boundaries = np.quantile(arcs.cpu(), np.arange(1, self.patches) / self.patches)
            arc_ranges = list(pairwise(np.r_[-np.inf, boundaries, np.inf]))
            patches = [
                surface[(arcs > low - PATCH_OVERLAP) & (arcs < high + PATCH_OVERLAP)] for low, high in arc_ranges
            ]
        for patch, arc_range in zip(patches, arc_ranges, strict=True):
            for mirrored in (False, True)[: 1 + self.mirror]:
                yield _View(network.backbone(patch.moved(MIRROR) if mirrored else patch), arc_range, mirrored)

    def _detect_boxes(self, view: _View, network: MaskMCNet) -> tuple[Tensor, Tensor]:
        """Return the regressed boxes of the positive anchors in `view`, and their predicted IoU."""
        proposer, encoding = network.proposer, view.encoding
        nodes, features = proposer.grid(encoding.clouds[network.grid_level], encoding.features[network.grid_level])
        centers = nodes[((nodes.pos / proposer.grid_step).floor() % self.anchor_stride == 0).all(1)]
        if network.point_hints:
            points = normalize_normals(encoding.clouds[0])
            outputs = predict_in_chunks(lambda chunk: network.describe(network.backbone.at(encoding, chunk)), points)
            votes = (points.pos + outputs[:, 1:4])[outputs[:, 0] > 0]
            vote_distances = (
                nearest_neighbours(votes, centers.pos, MIN_VOTES)[0][:, -1] if len(votes) else centers.area + torch.inf
            )
            centers = centers[vote_distances < proposer.grid_step]

        def score_boxes(boxes: Tensor) -> tuple[Tensor, Tensor]:
            chunks = boxes.split(max(1, MAX_ALIGNED_VALUES // (len(proposer.lattice) * features.shape[1])))
            predictions = [proposer(nodes, features, chunk, nodes.batch.new_zeros(len(chunk))) for chunk in chunks]
            scores, residuals = map(torch.cat, zip(*predictions, strict=True))
            return scores, residuals

        boxes = proposer.anchors(centers)[0]
        scores, residuals = score_boxes(boxes)
        positives = scores.argsort(descending=True)[: self.max_anchors].sort().values
        positives = positives[scores[positives] > self.min_iou[0]]
        boxes, scores, residuals = boxes[positives], scores[positives], residuals[positives]
        for _ in range(self.regressions):
            boxes = apply_residuals(boxes, residuals)
            scores, residuals = score_boxes(boxes)
        return view.mirror_boxes(boxes[scores > self.min_iou[1]]), scores[scores > self.min_iou[1]]

    def _cluster_boxes(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return one box per cluster and its mean score, most confident first."""
        if not len(boxes):
            return boxes, scores
        cluster_features = boxes.cpu().numpy() * [1, 1, 1, 0.3, 0.3, 0.3]
        clusters = torch.from_numpy(cluster_by_density(cluster_features, self.cluster_mm, MIN_VOTES)).to(boxes.device)
        boxes, scores, clusters = boxes[clusters >= 0], scores[clusters >= 0], clusters[clusters >= 0]
        counts, weights = clusters.bincount(), scores**4
        totals = weights.new_zeros(len(counts)).index_add_(0, clusters, weights)
        means = boxes.new_zeros(len(counts), 6).index_add_(0, clusters, boxes * weights[:, None]) / totals[:, None]
        confidence = scores.new_zeros(len(counts)).index_add_(0, clusters, scores) / counts
        order = (confidence * counts / (counts + MIN_VOTES)).argsort(descending=True)[:MAX_CANDIDATES]
        return means[order], confidence[order]

    def _label_queries(self, points: Cloud, masks: Tensor, predictor: "_MaskPredictor", queries: Cloud) -> Tensor:
        """Return the rows of `_rank_masks` for `queries`, given the `masks` of the surface `points`."""
        point_rows, nearest = _rank_masks(masks), nearest_neighbours(points.pos, queries.pos, 1)[1][:, 0]
        point_labels, needs_prediction = point_rows[:, 0], torch.ones_like(nearest, dtype=torch.bool)
        if self.skip_sure:
            is_confident = (masks.amax(1) > MIN_MASK_CONFIDENCE) | (masks.amax(1) < 1 - MIN_MASK_CONFIDENCE)
            neighbors = nearest_neighbours(points.pos, points.pos, 7)[1]
            is_uniform = (is_confident[neighbors] & (point_labels[neighbors] == point_labels[:, None])).all(1)
            needs_prediction = ~is_uniform[nearest]
        is_near = (queries.pos - points.pos[nearest]).norm(dim=1) < 3
        rows, needs_prediction = point_rows[nearest] * is_near[:, None], needs_prediction & is_near
        rows[:, 2] = torch.inf
        if needs_prediction.any():
            rows[needs_prediction] = predict_in_chunks(
                lambda chunk: _rank_masks(predictor(chunk)[:, : masks.shape[1]]), queries[needs_prediction]
            )
        return rows


class _MaskPredictor:
    """Predict (Q, T + 32) for queries: each box's mask probability, then those of both jaws' tooth indices."""

    def __init__(self, network: MaskMCNet, views: list[_View], boxes: Tensor) -> None:
        self.network, self.box_count = network, len(boxes)
        self.parts: list[tuple[_View, Tensor, Tensor, Context]] = []
        for view in views:
            if len(box_indices := view.select_boxes(boxes)):
                view_boxes, batch = view.mirror_boxes(boxes[box_indices]), torch.zeros_like(box_indices)
                context = network.masks.encode_context(
                    view.encoding.clouds[0], view.encoding.features[0], view_boxes, batch
                )
                self.parts.append((view, box_indices, view_boxes, context))

    def __call__(self, queries: Cloud) -> Tensor:
        sums = queries.pos.new_zeros(len(queries), self.box_count + 2 * TEETH_PER_JAW)
        counts = torch.zeros_like(sums)
        for view, box_indices, boxes, context in self.parts:
            view_queries = queries.moved(MIRROR) if view.mirrored else queries
            batch = torch.zeros_like(box_indices)
            query_indices = find_points_in_boxes(view_queries, boxes, batch)[1].unique()
            if not len(query_indices):
                continue
            selected = view_queries[query_indices]
            features = self.network.backbone.at(view.encoding, selected)
            outputs = self.network.describe(features)
            votes = selected.pos + outputs[:, 1:4]
            box, point, logits = self.network.masks(selected, features, votes, boxes, batch, context)
            sums[query_indices[point], box_indices[box]] += logits.sigmoid()
            counts[query_indices[point], box_indices[box]] += 1
            scores = outputs[:, 4:].softmax(1).view(-1, 2, TEETH_PER_JAW)
            sums[query_indices, self.box_count :] += (scores.flip(2) if view.mirrored else scores).flatten(1)
            counts[query_indices, self.box_count :] += 1
        return sums / counts.clamp_min(1)


def _rank_masks(masks: Tensor) -> Tensor:
    """Return rows (Q, 3): the 1-based indices of the two most probable `masks`, and their probabilities' log ratio.

    Index 0 is the gingiva, which ranks first if the masks' sum is at most 0.5. Where two teeth touch, the sum may
    exceed 0.5 although neither mask does.
    """
    total = masks.sum(1, keepdim=True)
    gingiva = (1 - total) * masks.amax(1, keepdim=True).clamp_min(1e-6) / total.clamp_min(1e-6)
    probabilities, indices = torch.cat([gingiva, masks], 1).topk(2)
    log_probabilities = probabilities.clamp_min(1e-6).log()
    return torch.cat([indices, log_probabilities[:, :1] - log_probabilities[:, 1:]], 1)


def _suppress_duplicate_masks(masks: Tensor, area: Tensor) -> Tensor:
    """Return the indices of the `masks` (N, T) whose area outside previous masks is both a majority and crown-sized."""
    is_covered, kept = torch.zeros_like(masks[:, 0]), []
    for index, mask in enumerate(masks.T):
        if area[mask & ~is_covered].sum() > max(MIN_CROWN_AREA, 0.5 * float(area[mask].sum())):
            kept.append(index)
            is_covered |= mask
    return torch.tensor(kept, dtype=torch.long, device=masks.device)
