"""Tooth numbering, and the coordinate frame in which a jaw is processed.

The arch frame is in mm. In both jaws, crowns point to +z, incisors lie toward +y, and tooth centers lie near z = 0.
A tooth index is a position on the arch, from 1 at -x to 16 at +x; index 0 is the gingiva.
"""

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from monai_ext.ops.points.rigid import fit_rigid
from monai_ext.ops.points.sampling import Cloud

JAWS = ("lower", "upper")
TEETH_PER_JAW = 16
# FDI numbers by jaw and tooth index.
FDI = np.array([[0, *range(38, 30, -1), *range(41, 49)], [0, *range(18, 10, -1), *range(21, 29)]])
# Indexed by Universal number, which enumerates the upper jaw's tooth indices and then the lower jaw's.
UNIVERSAL_TO_FDI = np.r_[FDI[1], FDI[0, 1:]]
# Mesiodistal widths in mm, from the central incisor to the third molar; intermediate between the two jaws.
CROWN_WIDTHS = np.array([7.0, 6.3, 7.3, 7.0, 7.0, 10.7, 10.2, 10.0])
# The minimum and maximum corner of the box that contains every crown in the arch frame.
CROWN_REGION = ((-55.0, -55.0, -14.0), (55.0, 45.0, 20.0))
MAX_TOOTH_RADIUS = 12.0
MIRROR = torch.diag(torch.tensor([-1.0, 1, 1, 1]))

_ARC = np.linspace(-85, 85, 341)
_HEADING = np.radians(76) * np.tanh(_ARC / 19)
_CURVE = np.stack([np.cos(_HEADING), -np.sin(_HEADING)], 1).cumsum(0) * (_ARC[1] - _ARC[0])
_CURVE += [0, 20] - _CURVE[len(_ARC) // 2]
_CURVE_TREE = cKDTree(_CURVE)


def convert_to_tooth_indices(numbers: np.ndarray) -> np.ndarray:
    """Convert FDI `numbers` to tooth indices. 0 and negative labels are unchanged."""
    table = np.zeros(FDI.max() + 1, np.int64)
    table[FDI] = np.arange(TEETH_PER_JAW + 1)
    return np.where(numbers < 0, numbers, table[numbers.clip(0)])


def is_upper(numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the FDI `numbers` that belong to the upper jaw."""
    return np.isin(numbers, FDI[1, 1:])


def evaluate_arch_curve(arc: np.ndarray) -> np.ndarray:
    """Return the points (N, 2) of the template arch at the signed arc lengths `arc` from the midline."""
    return np.stack([np.interp(arc, _ARC, column) for column in _CURVE.T], 1)


def compute_arc_positions(widths: np.ndarray = CROWN_WIDTHS) -> np.ndarray:
    """Return the signed arc lengths of the 16 tooth centers, given the crown `widths` of one quadrant."""
    quadrant_arcs = widths.cumsum() - widths / 2
    return np.r_[-quadrant_arcs[::-1], quadrant_arcs]


def get_template_centers(tooth_indices: Tensor) -> Tensor:
    """Return the centers (T, 3) of the teeth with `tooth_indices` on the template arch."""
    centers = torch.from_numpy(evaluate_arch_curve(compute_arc_positions())).float()
    return torch.nn.functional.pad(centers, (0, 1))[tooth_indices.cpu() - 1]


def project_onto_arch(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the arc length along, and the distance from, the template arch of `points` in the arch frame."""
    distance, index = _CURVE_TREE.query(points[:, :2])
    return _ARC[index], distance


def is_in_crown_region(points: Tensor) -> Tensor:
    """Return a mask of the `points` inside `CROWN_REGION`, which excludes a model's base and the palatal vault."""
    low, high = points.new_tensor(CROWN_REGION)
    return ((points > low) & (points < high)).all(1)


def compute_tooth_means(cloud: Cloud, tooth_indices: Tensor) -> tuple[Tensor, Cloud]:
    """Return the tooth indices present, and each tooth's centroid, mean normal and area."""
    present = tooth_indices[tooth_indices > 0].unique()
    weights = (tooth_indices == present[:, None]) * cloud.area.clamp_min(1e-12)
    area = weights.sum(1, keepdim=True)
    return present, Cloud.from_rows(torch.cat([weights @ cloud.rows()[:, :6] / area, area], 1))


def fit_pose_to_labels(cloud: Cloud, tooth_indices: Tensor) -> Tensor:
    """Return the 4x4 transform to the arch frame that fits the labeled teeth of `cloud` to the template arch."""
    present, teeth = compute_tooth_means(cloud, tooth_indices)
    template = get_template_centers(present).to(cloud.pos)
    # Nearly collinear teeth leave the roll undetermined, so the crown direction is a weak additional constraint.
    source = torch.cat([teeth.pos, teeth.pos + 5 * compute_crown_direction(cloud, tooth_indices)])
    target = torch.cat([template, template + template.new_tensor([0, 0, 5])])
    return fit_rigid(source, target, torch.ones(len(source)).to(source))


def compute_crown_direction(cloud: Cloud, tooth_indices: Tensor) -> Tensor:
    """Return the unit occlusal direction, whether the normals of `cloud` point outward or inward."""
    present, teeth = compute_tooth_means(cloud, tooth_indices)
    crowns = cloud[tooth_indices > 0]
    radial_offsets = crowns.pos - teeth.pos[torch.searchsorted(present, tooth_indices[tooth_indices > 0])]
    sign = 1 if (radial_offsets * crowns.normal).sum(1) @ crowns.area >= 0 else -1
    return sign * torch.nn.functional.normalize(teeth.normal.mean(0), dim=0)


def compute_tooth_boxes(points: Tensor, tooth_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tooth indices present, and each tooth's bounding box (T, 6) as center and size.

    Points farther than `MAX_TOOTH_RADIUS` from the tooth's mean are excluded as label outliers.
    """
    rows = (tooth_indices > 0).nonzero()[:, 0]
    columns = points.index_select(0, rows).T.contiguous()  # reductions over a short last axis are slow
    tooth_indices = tooth_indices[rows]
    counts = tooth_indices.bincount(minlength=TEETH_PER_JAW + 1)
    present = counts.nonzero()[:, 0]
    mean = torch.stack([tooth_indices.bincount(column, TEETH_PER_JAW + 1) for column in columns]).to(points) / counts
    is_inlier = (columns - mean.index_select(1, tooth_indices)).square().sum(0) < MAX_TOOTH_RADIUS**2
    index = (tooth_indices * is_inlier).expand(3, -1)
    low, high = (mean.scatter_reduce(1, index, columns, reduction).T[present] for reduction in ("amin", "amax"))
    return present, torch.cat([(low + high) / 2, (high - low).clamp_min(1)], 1)
