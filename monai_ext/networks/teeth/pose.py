"""Estimate a jaw's pose from depth images."""

import itertools
from collections.abc import Callable

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn
from torch.nn import functional

from monai_ext.ops.points.rigid import build_rigid_matrix, fit_rigid, transform_points
from monai_ext.ops.points.sampling import Cloud
from monai_ext.ops.teeth.top_view import VIEW_PIXELS, VIEW_SPACING, render_top_view

__all__ = ["JawPoseNet"]

POSITION_UNITS = (20.0, 20.0, 4.0)  # mm
TOLERANCE = 3.0  # mm between a pixel's predicted and fitted position
ROTATION_COUNT = 8
MIN_UNAMBIGUOUS_FIT = 450.0  # mm² of inlier crown area; a half arch exceeds it
MAX_CANDIDATES = 5
MAX_DISTINCT_TRACE = 2.6  # trace of the relative rotation between two poses 37° apart


class JawPoseNet(nn.Module):
    """A small U-Net that segments the crowns in an occlusal view and regresses their positions in the arch frame.

    `find` renders a scan from 26 directions and fits a rigid transform to the most consistent prediction. The views
    show neither a model's base nor the sign of the normals, and a half arch is aligned to its position in a whole
    arch. The thesis has no such step, because its scans were aligned.
    """

    def __init__(self, channels: tuple[int, ...] = (24, 40, 56, 64)) -> None:
        super().__init__()

        def build_convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
            return Convolution(2, in_channels, out_channels, stride, norm="batch", act="relu", bias=False)

        self.down = nn.ModuleList(build_convolution(a, b, 2) for a, b in itertools.pairwise((5, *channels)))
        self.blocks = nn.ModuleList(build_convolution(width, width) for width in channels)
        self.summary = nn.Sequential(nn.Linear(channels[-1], 128), nn.ReLU(), nn.Linear(128, channels[-1]))
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1, bias=False) for a, b in itertools.pairwise(channels))
        self.up = nn.ModuleList(build_convolution(width, width) for width in channels[:-1])
        self.head = nn.Conv2d(channels[0], 4, 1)

    def forward(self, views: Tensor) -> Tensor:
        """Map `views` (B, 3, 64, 64) to (B, 4, 32, 32): the crown logit, then the position in mm."""
        ramp = torch.linspace(-2, 2, VIEW_PIXELS).to(views)
        positions = torch.stack(torch.meshgrid(ramp, ramp, indexing="ij")).expand(len(views), -1, -1, -1)
        current, skips = torch.cat([views, positions], 1).contiguous(memory_format=torch.channels_last), []
        for down, block in zip(self.down, self.blocks, strict=True):
            current = down(current)
            current = current + block(current)
            skips.append(current)
        current = current + self.summary(current.mean((2, 3)))[..., None, None]
        for level in reversed(range(len(self.up))):
            current = skips[level] + functional.interpolate(
                self.narrow[level](current), scale_factor=2, mode="bilinear"
            )
            current = current + self.up[level](current)
        return self.head(current) * views.new_tensor([1, *POSITION_UNITS])[:, None, None]

    @property
    def steps(self) -> int:
        """The number of training steps taken."""
        return int(self.get_buffer("down.0.adn.N.num_batches_tracked"))

    @torch.no_grad()
    def find(self, surface: Cloud, judge: Callable[[Tensor], float] | None = None) -> tuple[Tensor, float]:
        """Return the 4x4 rigid transform of `surface` to the arch frame, and the largest inlier crown area in mm².

        A few molars are nearly symmetric front to back and top to bottom. If the inlier area is small, the scoring
        function `judge` therefore selects among several distinct poses.
        """
        poses, fit = self.find_candidates(surface, 1 if judge is None else MAX_CANDIDATES)
        return max(poses, key=judge) if judge and len(poses) > 1 else poses[0], fit

    @torch.no_grad()
    def find_candidates(self, surface: Cloud, max_count: int = MAX_CANDIDATES) -> tuple[list[Tensor], float]:
        """Return the best pose and, if its inlier area is small, distinct ones up to `max_count`; and that area."""
        points = surface.pooled(VIEW_SPACING)[0].pos
        directions = _compute_view_rotations(points)
        poses, scores = initial_fit = self._fit_poses(points, directions)
        for _ in range(2):
            angles = (2 * torch.pi / ROTATION_COUNT * torch.arange(ROTATION_COUNT)).to(points)
            cos, sin, zero = angles.cos(), angles.sin(), 0 * angles
            rotations = torch.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], 1).view(-1, 3, 3)
            initial_poses = torch.cat(
                [build_rigid_matrix(rotations) @ poses[scores.argmax()], poses[scores.topk(4).indices[1:]]]
            )
            poses, scores = self._fit_poses(points, initial_poses)
        # The network is most accurate near the arch frame, so the best poses are scored again from there.
        poses, scores = self._fit_poses(points, poses[scores.topk(4).indices])
        best_pose, fit = poses[scores.argmax()], float(scores.max())
        if max_count == 1 or fit > MIN_UNAMBIGUOUS_FIT:
            return [best_pose], fit
        rotated_fit = self._fit_poses(points, torch.diag(points.new_tensor([-1, -1, 1, 1])) @ directions)
        poses, scores = map(torch.cat, zip(initial_fit, rotated_fit, strict=True))
        candidates = [best_pose]
        for pose in poses[scores.argsort(descending=True)]:
            if len(candidates) < max_count and all(
                (pose[:3, :3] * other[:3, :3]).sum() < MAX_DISTINCT_TRACE for other in candidates
            ):
                candidates.append(pose)
        return [best_pose, *self._fit_poses(points, torch.stack(candidates))[0][1:]], fit

    def _fit_poses(self, points: Tensor, initial_poses: Tensor) -> tuple[Tensor, Tensor]:
        """Render `points` under each of `initial_poses`, and return the fitted poses and their inlier areas."""
        rendered = [render_top_view(transform_points(points, pose)) for pose in initial_poses]
        views, visible_indices = zip(*rendered, strict=True)
        predictions, index = self(torch.stack(views)).flatten(2), torch.stack(visible_indices).flatten(1)
        crown_probability = predictions[:, 0].sigmoid() * (index >= 0)
        visible_points, positions = points[index], predictions[:, 1:].mT
        weights = crown_probability.square()
        for _ in range(3):
            poses = fit_rigid(visible_points, positions, weights)
            squared_error = (transform_points(visible_points, poses) - positions).square().sum(2) / TOLERANCE**2
            weights = crown_probability.square() / (1 + squared_error)
        is_upright = (poses[:, 2, :3] * initial_poses[:, 2, :3]).sum(1) > 0.5
        return poses, 9 * (crown_probability * (-squared_error / 2).exp()).sum(1) * is_upright


def _compute_view_rotations(points: Tensor) -> Tensor:
    """Return the 26 rotations that view `points` from the faces, edges and corners of their principal-axes cube."""
    centered = points - points.mean(0)
    axes = torch.linalg.eigh(centered.T @ centered).eigenvectors
    axes = axes * torch.where((centered @ axes).pow(3).sum(0) < 0, -1, 1)  # independent of the input pose
    cube_offsets = points.new_tensor([offset for offset in itertools.product((-1, 0, 1), repeat=3) if any(offset)])
    up = functional.normalize(cube_offsets @ axes.T, dim=1)
    right = functional.normalize(torch.linalg.cross(up, axes.T[cube_offsets.abs().argmin(1)] + 0.1 * axes[:, 0]), dim=1)
    return build_rigid_matrix(torch.stack([right, torch.linalg.cross(up, right), up], 1))
