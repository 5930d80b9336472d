"""Simulate missing teeth and model bases in the tables of `AlignJawd`."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from monai_ext.ops.teeth.arch import CROWN_REGION, TEETH_PER_JAW

# Column indices of the tables, after the position and the normal.
AREA, TOOTH_INDEX, ARC_POSITION, TOOTH_DISTANCE, BORDER = range(6, 11)
MIN_POINTS = 30
BASE_SPACING = 0.6  # mm
FLOOR_MARGIN = 6.0  # mm


def remove_tooth(tables: list[np.ndarray], tooth_index: int, ridge_height: float) -> list[np.ndarray]:
    """Replace the crown with `tooth_index` by a ridge interpolated from the adjacent gingiva. Modifies `tables`."""
    reference = tables[-1]
    crown = reference.compress(reference[:, TOOTH_INDEX] == tooth_index, 0)
    if len(crown) < MIN_POINTS:
        return tables
    x, y = crown[:, :2].mean(0)
    is_near = (reference[:, 0] - x) ** 2 + (reference[:, 1] - y) ** 2 < 8**2
    gingiva = reference.compress(is_near & (reference[:, TOOTH_INDEX] == 0) & (reference[:, TOOTH_DISTANCE] < 1.5), 0)
    if len(gingiva) < 5:
        return tables
    (gingiva_x, gingiva_y, gingiva_z), cropped = gingiva[:: max(1, len(gingiva) // 80), :3].T[..., None], []
    for table in tables:
        is_removed = table[:, TOOTH_INDEX] == tooth_index
        rows = np.flatnonzero(is_removed & (table[:, 5] > 0.1))
        ridge = table[rows]
        offset_x, offset_y = ridge[:, 0].copy() - gingiva_x, ridge[:, 1].copy() - gingiva_y
        inverse_distance = 1 / (offset_x**2 + offset_y**2 + 0.2)
        weights = inverse_distance**2 / (inverse_distance**2).sum(0)
        height = (gingiva_z * weights).sum(0)
        slopes = 4 * weights * (gingiva_z - height) * inverse_distance
        normal = np.stack([(slopes * offset_x).sum(0), (slopes * offset_y).sum(0), np.ones_like(height)], 1)
        ridge[:, 2] = height + ridge_height * (1 - np.exp(-1 / inverse_distance.max(0) / 4))
        ridge[:, AREA] *= ridge[:, 5]
        ridge[:, 3:6] = normal / np.linalg.norm(normal, axis=1, keepdims=True)
        ridge[:, TOOTH_INDEX] = ridge[:, BORDER] = 0
        table[rows], is_removed[rows] = ridge, False
        cropped.append(table.compress(~is_removed, 0))
    return cropped


def close_gap(tables: list[np.ndarray], tooth_index: int) -> list[np.ndarray]:
    """Remove the tooth with `tooth_index` and its gingiva, and move the distal teeth into the gap.

    This simulates an orthodontic extraction. `tables` is returned unchanged unless the last table has the tooth and its
    distal neighbor.
    """
    side, reference = 1 if tooth_index > TEETH_PER_JAW // 2 else -1, tables[-1]
    crown, neighbor = (reference.compress(reference[:, TOOTH_INDEX] == tooth_index + step, 0) for step in (0, side))
    if min(len(crown), len(neighbor)) < MIN_POINTS:
        return tables
    direction = neighbor[:, :2].mean(0) - crown[:, :2].mean(0)
    direction /= np.linalg.norm(direction)
    width = np.ptp(np.percentile(crown[:, :2] @ direction, [1, 99]))
    center = crown[:, ARC_POSITION].mean()
    closed = []
    for table in tables:
        arc_offsets, labels = side * (table[:, ARC_POSITION] - center), table[:, TOOTH_INDEX]
        is_kept = np.where(labels > 0, labels != tooth_index, abs(arc_offsets) > width / 2)
        is_distal = np.where(labels > 0, side * (labels - tooth_index) > 0, arc_offsets > 0)[is_kept]
        closed.append(table.compress(is_kept, 0))
        closed[-1][is_distal, :2] -= width * direction
        closed[-1][is_distal, ARC_POSITION] -= side * width
    return closed


def build_base_rows(surface: np.ndarray, rim_distance: float, floor_height: float) -> np.ndarray:
    """Return table rows for a model base below `surface`, whose gingiva ends `rim_distance` mm from the teeth.

    Vertical walls extend from that rim to a horizontal floor at z = `floor_height`, if it is in the crown region.
    """
    rim = surface.compress(surface[:, TOOTH_DISTANCE] > rim_distance - BASE_SPACING, 0)[::3]
    rim[:, 5], rim[:, AREA], rim[:, TOOTH_INDEX], rim[:, BORDER] = 0, BASE_SPACING**2, 0, 0
    rim[:, 3:6] /= np.linalg.norm(rim[:, 3:6], axis=1, keepdims=True).clip(1e-6)
    depths = np.arange(BASE_SPACING, 15, BASE_SPACING)
    walls = np.tile(rim, (len(depths), 1))
    walls[:, 2] -= depths.repeat(len(rim))
    walls = walls.compress(walls[:, 2] > max(floor_height, CROWN_REGION[0][2]), 0)
    if floor_height < CROWN_REGION[0][2]:
        return walls
    offsets = np.arange(BASE_SPACING, FLOOR_MARGIN, BASE_SPACING)
    floor = np.tile(rim.compress(rim[:, 2] > floor_height, 0), (len(offsets), 1))
    floor[:, :2] += floor[:, 3:5] * offsets.repeat(len(floor) // len(offsets))[:, None]
    floor[:, 2:6] = floor_height, 0, 0, 1
    return np.concatenate([walls, floor])


def sample_prism_base(points: Tensor, rng: np.random.RandomState) -> Tensor:
    """Sample the positions of a plaster model's base below `points`: a prism with a flat top."""
    low, high = points[:, :2].T.contiguous().aminmax(dim=1)
    half_size = (high - low) / 2 + torch.from_numpy(rng.uniform(-2, 8, 2)).float()
    top = rng.uniform(-20, -6)
    prism = _build_prism(rng.choice([5, 6, 7, 24]))
    positions = prism * torch.cat([half_size, half_size.new_tensor([rng.uniform(8, 25)])])
    return positions + torch.cat([(low + high) / 2, half_size.new_tensor([top])])


@cache
def _build_prism(side_count: int) -> Tensor:
    """Return points on a prism with `side_count` sides that circumscribes the unit circle, from z = -1 to 0."""
    plane = torch.cartesian_prod(*[torch.linspace(-1.25, 1.25, 90)] * 2)
    angles = 2 * torch.pi * torch.arange(side_count) / side_count
    side_normals = torch.stack([angles.sin(), -angles.cos()])
    plane = plane[(plane @ side_normals).amax(1) <= 1]
    rim_angles = torch.linspace(0, 2 * torch.pi, 220)
    rim = torch.stack([rim_angles.cos(), rim_angles.sin()], 1)
    rim = rim / (rim @ side_normals).amax(1, keepdim=True)
    layers = [(plane, 0.0), (plane, -1.0), *((rim, -step / 20) for step in range(20))]
    return torch.cat([torch.nn.functional.pad(ring, (0, 1), value=height) for ring, height in layers])
