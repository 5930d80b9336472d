"""Mask-MCNet: detect each tooth's bounding box, then segment the points inside it."""

from typing import Any

import torch
from torch import Tensor, nn

from monai_ext.networks.points.backbones import PointBackbone, PointCNN
from monai_ext.networks.points.xconv import build_dense_block
from monai_ext.networks.teeth.boxes import ToothProposer, compute_box_iou, compute_box_residuals
from monai_ext.networks.teeth.masks import MaskBranch
from monai_ext.networks.teeth.pose import JawPoseNet
from monai_ext.networks.teeth.priors import ArchPriors
from monai_ext.networks.teeth.rows import unpack_clouds
from monai_ext.ops.points.sampling import Cloud, weighted_sample
from monai_ext.ops.teeth.arch import TEETH_PER_JAW

__all__ = ["MaskMCNet"]

VOTE_UNIT = 3.0  # mm
POINT_CHANNELS = 4 + 2 * TEETH_PER_JAW


class MaskMCNet(nn.Module):
    """Mask-MCNet (section 5.4), with its pose network and numbering priors.

    Use `MaskMCNetInferer` to label a scan. Called on points (B, 7, N) of position in the arch frame, normal and area,
    it returns per-point outputs (B, 36, N): the tooth logit, the offset to the tooth's center in mm, and the logits of
    the 16 lower and then the 16 upper tooth indices.

    The per-point outputs are not in the thesis. They prune the anchors, help the mask branch separate adjacent teeth,
    and contribute to the numbering.

    The ``paper`` preset has none of them, and departs from the thesis as follows:

    - Lengths are in mm, with the thesis's unit of one standard deviation taken as 24.4 mm, because scaling to unit
      variance would enlarge a half arch. A pose network aligns the scan, and training simulates its error.
    - The backbone's widths and depths are ours. It is a residual U-Net on voxel grids that start at 0.2 mm, with layer
      normalization; X starts as the identity, and a final X-Conv transfers the features to the mesh's faces.
    - The grid receives the features of the backbone's 0.8 mm level, not of every point. The Monte Carlo network has two
      layers with radii of 3 and 1.3 mm. It estimates the density once per point, and r in Eq. 5.6 is the radius.
    - There are two anchor sizes, as in the implementation details; the thesis's section on proposals has four.
    - A tooth's best anchors are also positive, because the published sizes overlap a molar by less than 0.4. Jittered
      target boxes are added to the 32 anchors, and negative anchors are sampled by their overlap.
    - The regression targets are scaled offsets and log size ratios, not differences. The heads also get the box size.
    - Masks are trained in jittered target boxes with a 2 mm margin, not in positive anchors. The loss weights their
      two classes equally instead of sampling them equally.
    - Inference scores the anchors of every second node along each axis, regresses at most 512 per patch, and scores
      them again. Boxes with mostly the same mask are merged.
    - The numbering is a dynamic program over position, size and spacing priors, not a constraint satisfaction search.
    - An epoch is 100 steps, and the learning rate, which the thesis does not state, follows the bundles' schedule.

    Args:
        backbone: the point backbone; by default a small `PointCNN`.
        proposer: keyword arguments for `ToothProposer`.
        grid_level: the backbone level whose features are transferred to the grid.
        mask_convolutions: the number of X-Conv layers in the mask branch.
        point_hints: predict the per-point outputs. If False, they are all 0.
        anchors: the number of positive anchors, and of negative anchors, sampled per training crop.
        positive_iou: anchors with a higher IoU are positive, as are each tooth's best-matching anchors.
        negative_iou: anchors with a lower IoU are negative.
    """

    def __init__(
        self,
        backbone: PointBackbone | None = None,
        proposer: dict[str, Any] | None = None,
        grid_level: int = 1,
        mask_convolutions: int = 0,
        point_hints: bool = True,
        anchors: int = 32,
        positive_iou: float = 0.35,
        negative_iou: float = 0.35,
    ) -> None:
        super().__init__()
        self.backbone = backbone = backbone or PointCNN()
        self.grid_level, self.point_hints, self.anchors = grid_level, point_hints, anchors
        self.positive_iou, self.negative_iou = positive_iou, negative_iou
        self.pose, self.priors = JawPoseNet(), ArchPriors()
        self.proposer = ToothProposer(backbone.channels[grid_level], **(proposer or {}))
        self.masks = MaskBranch(backbone.channels[0], backbone.out_channels, mask_convolutions, backbone.spacing)
        point_head = nn.Sequential(build_dense_block(backbone.out_channels, 64), nn.Linear(64, POINT_CHANNELS))
        self.point_head = point_head if point_hints else None

    def forward(self, points: Tensor, jaws: Any = None) -> Any:
        """Return the per-point outputs or, given a batch `jaws` from `collate_jaws`, the input of `MaskMCNetLoss`."""
        surface, queries = unpack_clouds(points, jaws)
        encoding = self.backbone(surface)
        features = self.backbone.at(encoding, queries)
        outputs = self.describe(features)
        if jaws is None:
            return outputs.view(len(points), -1, POINT_CHANNELS).mT

        nodes, grid_features = self.proposer.grid(encoding.clouds[self.grid_level], encoding.features[self.grid_level])
        boxes, batch, overlap, tooth, is_positive = self._sample_training_boxes(nodes, jaws.boxes, jaws.boxes_batch)
        scores, residuals = self.proposer(nodes, grid_features, boxes, batch)

        # At inference, masks are predicted in regressed boxes, so they are trained in boxes with a similar error.
        jittered_boxes = _jitter_boxes(jaws.boxes, 0.5)
        context = self.masks.encode_context(encoding.clouds[0], encoding.features[0], jittered_boxes, jaws.boxes_batch)
        votes = queries.pos + outputs[:, 1:4].detach()
        box, point, masks = self.masks(queries, features, votes, jittered_boxes, jaws.boxes_batch, context)
        return {
            "iou": scores,
            "target_iou": overlap,
            "residuals": residuals[is_positive],
            "target_residuals": compute_box_residuals(boxes[is_positive], jaws.boxes[tooth[is_positive]]),
            "masks": masks,
            "target_masks": jaws.label[point] == jaws.slots[box],
            "points": outputs if self.point_hints else None,
            "views": self.pose(jaws.views) if len(jaws.views) else None,
        }

    def certainty(self, points: Tensor) -> Tensor:
        """Return the probability (B, N) of the most likely tooth at each of `points` (B, 7, N)."""
        return self.predict_teeth(points).amax(1)

    def predict_teeth(self, points: Tensor) -> Tensor:
        """Return the probabilities (B, 32, N) of the lower and then the upper tooth indices at `points` (B, 7, N)."""
        outputs = self(points)
        return outputs[:, :1].sigmoid() * outputs[:, 4:].softmax(1)

    def describe(self, features: Tensor) -> Tensor:
        """Compute the per-point outputs (N, 36) from the backbone's `features`."""
        if self.point_head is None:
            return features.new_zeros(len(features), POINT_CHANNELS)
        outputs = self.point_head(features)
        return torch.cat([outputs[:, :1], VOTE_UNIT * outputs[:, 1:4], outputs[:, 4:]], 1)

    @torch.no_grad()
    def _sample_training_boxes(self, nodes: Cloud, targets: Tensor, target_batch: Tensor) -> tuple[Tensor, ...]:
        """Sample balanced anchors and jittered target boxes.

        Returns:
            The boxes, and each one's batch index, IoU, matched target index and whether it is positive.
        """
        anchors, anchor_batch = self.proposer.anchors(nodes)
        samples = []
        for batch_index in target_batch.unique():
            target_indices = (target_batch == batch_index).nonzero()[:, 0]
            jittered = torch.cat([_jitter_boxes(targets[target_indices], std) for std in (0.3, 1.0)])
            boxes = torch.cat([jittered, anchors[anchor_batch == batch_index]])
            overlaps = compute_box_iou(boxes, targets[target_indices])
            overlap, tooth = overlaps.max(1)
            best_overlap = overlaps[len(jittered) :].amax(0)[tooth]
            is_positive = (overlap > self.positive_iou) | ((overlap >= 0.8 * best_overlap) & (overlap > 0.1))
            is_negative = ~is_positive & (overlap < self.negative_iou)
            selected = [torch.arange(len(jittered), device=target_indices.device)]
            for mask in (is_positive, is_negative):
                index = mask[len(jittered) :].nonzero()[:, 0] + len(jittered)
                # Most negative anchors overlap no tooth and are easy examples.
                weights = (overlap[index] + 0.03).log() if mask is is_negative else torch.zeros_like(overlap[index])
                selected.append(index[weighted_sample(weights, self.anchors)])
            index = torch.cat(selected)
            batch = batch_index.expand(len(index))
            samples.append((boxes[index], batch, overlap[index], target_indices[tooth[index]], is_positive[index]))
        return tuple(torch.cat(column) for column in zip(*samples, strict=True))


def _jitter_boxes(boxes: Tensor, std: float) -> Tensor:
    noise = std * torch.randn_like(boxes)
    return torch.cat([boxes[:, :3] + noise[:, :3], boxes[:, 3:] * (noise[:, 3:] / 6).exp()], 1)
