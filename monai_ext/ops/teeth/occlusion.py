"""Detect an opposing jaw above the crowns."""

from torch import Tensor

from monai_ext.ops.points.sampling import Cloud
from monai_ext.ops.teeth.arch import compute_crown_direction, compute_tooth_means

# The cylinder above a crown's centroid, in mm. It starts above the tips of the adjacent teeth.
CYLINDER_RADIUS = 6.0
CYLINDER_HEIGHTS = (6.0, 25.0)
MIN_COVERING_AREA = 20.0  # mm²; a crown of a single jaw has 0, and one in occlusion typically over 100


def find_covered_teeth(surface: Cloud, tooth_indices: Tensor) -> Tensor:
    """Return whether each tooth present has another part of `surface`, in any pose, in its occlusal direction."""
    present, teeth = compute_tooth_means(surface, tooth_indices)
    offsets = surface.pos - teeth.pos[:, None]
    heights = offsets @ compute_crown_direction(surface, tooth_indices)
    is_above = (heights > CYLINDER_HEIGHTS[0]) & (heights < CYLINDER_HEIGHTS[1])
    is_near_axis = offsets.square().sum(2) - heights.square() < CYLINDER_RADIUS**2
    return ((is_above & is_near_axis & (tooth_indices != present[:, None])) * surface.area).sum(1) > MIN_COVERING_AREA
