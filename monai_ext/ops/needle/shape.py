"""A needle as a straight or parabolic cylinder, and coordinate frames aligned with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine

__all__ = ["Needle"]

SEGMENT_MM = 5.0
# The voxel axis of the ultrasound beam: 1 if depth increases with the second index, "1-" if it decreases.
BeamAxis = int | str | None


@dataclass(frozen=True, eq=False)
class Needle:
    """The visible part of a needle, in mm. Positions along it are measured on its chord, from the entry.

    Attributes:
        entry: the point where the needle enters the field of view.
        tip: the opposite end point.
        diameter: the shaft diameter.
        bow: the vector from the chord's midpoint to the shaft's midpoint, orthogonal to the chord. Zero if straight.
        confidence: the detection score, in [0, 1].
        tip_certain: False if it is ambiguous which end is the tip.

    Example:
        >>> needle = Needle(np.zeros(3), np.array([10.0, 0, 0]), diameter=1.0)
        >>> needle.depth(np.array([[5, 0.25, 0], [12, 0, 0]]))
        array([ 0.25, -2.  ])
    """

    entry: np.ndarray
    tip: np.ndarray
    diameter: float
    bow: np.ndarray = field(default_factory=lambda: np.zeros(3))
    confidence: float = 1.0
    tip_certain: bool = True

    @cached_property
    def length(self) -> float:
        """The length of the chord, in mm."""
        return float(np.linalg.norm(self.tip - self.entry))

    @cached_property
    def direction(self) -> np.ndarray:
        """The unit vector from the entry to the tip."""
        return (self.tip - self.entry) / self.length

    def reversed(self) -> "Needle":
        """Return a copy with `entry` and `tip` swapped."""
        return replace(self, entry=self.tip, tip=self.entry)

    def at(self, along: np.ndarray | float) -> np.ndarray:
        """Return the (..., 3) axis points at the chord positions `along`, extrapolated beyond the ends."""
        fraction = np.asarray(along)[..., None] / self.length
        return self.entry + fraction * (self.tip - self.entry) + 4 * fraction * (1 - fraction) * self.bow

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the position of each of `points` along the axis, and its distance from the axis."""
        offsets = points - self.entry
        along = offsets @ self.direction
        squared = np.einsum("...i,...i", offsets, offsets) - along**2
        if self.bow.any():
            bend = 4 * along * (self.length - along) / self.length**2
            squared += bend * (bend * (self.bow @ self.bow) - 2 * offsets @ self.bow)
        return along, np.sqrt(np.maximum(squared, 0))

    def depth(self, points: np.ndarray) -> np.ndarray:
        """Return the signed distance of each of `points` from the needle's surface, positive inside."""
        along, distance = self.locate(points)
        return np.minimum(self.diameter / 2 - distance, np.minimum(along, self.length - along))

    def voxels(self, shape: Sequence[int], affine: np.ndarray, radius: float, beyond: float = 0.0) -> np.ndarray:
        """Return the (N, 3) indices of the voxels within `radius` mm of the axis, up to `beyond` mm past each end."""
        inverse = np.linalg.inv(affine)
        margin = (radius + 0.1) * np.linalg.norm(inverse[:3, :3], axis=1)
        # Process short segments, because the bounding box of a whole oblique needle is mostly background.
        boundaries = np.linspace(-beyond, self.length + beyond, int((self.length + 2 * beyond) / SEGMENT_MM) + 2)
        voxel_groups = [np.empty((0, 3), int)]
        for start, stop in np.column_stack([boundaries[:-1], boundaries[1:]]):
            axis = apply_affine(inverse, self.at(np.linspace(start, stop, 4)))
            low = np.maximum(np.ceil(axis.min(0) - margin), 0).astype(int)
            high = np.minimum(np.floor(axis.max(0) + margin) + 1, shape).astype(int)
            if (high > low).all():
                indices = np.indices(high - low).reshape(3, -1).T + low
                along, distance = self.locate(apply_affine(affine, indices))
                voxel_groups.append(indices[(distance <= radius) & (along >= start) & (along < stop)])
        return np.concatenate(voxel_groups)

    def mask(self, shape: Sequence[int], affine: np.ndarray) -> np.ndarray:
        """Return a uint8 mask that is 1 at the voxels whose centers are inside the needle."""
        return rasterize_needles([self], shape, affine)


def measure_separation(first: Needle, second: Needle) -> float:
    """Return the minimum distance between the surfaces of two needles, in mm; negative if they intersect."""
    points = first.at(np.linspace(0, first.length, 2 + int(4 * first.length)))
    return float(-second.depth(points).max() - first.diameter / 2)


def rasterize_needles(needles: Sequence[Needle], shape: Sequence[int], affine: np.ndarray) -> np.ndarray:
    """Return the union of the masks of `needles`, as uint8."""
    mask = np.zeros(shape, np.uint8)
    for needle in needles:
        mask[*needle.voxels(shape, affine, needle.diameter / 2).T] = 1
    return mask


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale (..., 3) `vectors` to unit length."""
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None]


def orthogonalize_vectors(vectors: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Project `vectors` onto the planes orthogonal to the unit vectors `axes`, and normalize them."""
    vectors = vectors + np.array([1e-7, 2.3e-7, 3.7e-7])  # avoids a zero projection if the two are parallel
    return normalize_vectors(vectors - np.einsum("...i,...i", vectors, axes)[..., None] * axes)


def complete_frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (..., 3, 3) matrices whose rows are the orthonormal `first` and `second`, and their cross product."""
    next_axes, previous_axes = [1, 2, 0], [2, 0, 1]  # np.cross is ten times slower on small arrays
    third = first[..., next_axes] * second[..., previous_axes] - first[..., previous_axes] * second[..., next_axes]
    return np.stack(np.broadcast_arrays(first, second, third), axis=-2)


def build_needle_frames(along: np.ndarray, up: np.ndarray, fix_up_axis: bool) -> np.ndarray:
    """Build frames whose first two axes span a plane that contains the needle direction `along`.

    With `fix_up_axis`, the first axis is `up`, as required for a beam. Otherwise the second axis is `along`.
    """
    if fix_up_axis:
        return complete_frames(up, orthogonalize_vectors(along, up))
    return complete_frames(orthogonalize_vectors(up, along), along)


def get_beam_index(beam_axis: BeamAxis) -> int:
    """Return the axis index of `beam_axis` without its sign, or 0 if it is None."""
    return int(str(beam_axis or 0)[0])


def get_beam_direction(affine: np.ndarray, beam_axis: int | str) -> np.ndarray:
    """Return the unit vector that points away from the probe."""
    return normalize_vectors(affine[:3, get_beam_index(beam_axis)]) * (-1 if str(beam_axis).endswith("-") else 1)


def compute_view_frame(needle: Needle, affine: np.ndarray, beam_axis: BeamAxis = None) -> np.ndarray:
    """Return a matrix whose rows are the downward direction, rightward direction and normal of the in-plane view.

    The plane contains the needle and the beam. Without a beam, it contains the voxel axis least parallel to it.
    """
    axes = normalize_vectors(affine[:3, :3].T)
    up = axes[np.abs(axes @ needle.direction).argmin()] if beam_axis is None else get_beam_direction(affine, beam_axis)
    return build_needle_frames(needle.direction, up, fix_up_axis=beam_axis is not None)
