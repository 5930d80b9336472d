"""Measure the teeth and the arch of a labeled jaw in the arch frame."""

from dataclasses import dataclass

import numpy as np

from monai_ext.ops.teeth.arch import MAX_TOOTH_RADIUS, TEETH_PER_JAW, compute_arc_positions, evaluate_arch_curve

# Tooth indices, as the pair of the -x and the +x side.
CENTRAL_INCISORS, CANINES, FIRST_MOLARS = (8, 9), (6, 11), (3, 14)
INCISORS = range(7, 11)
MIN_POINT_COUNT = 10
EDGE_FRACTION = 0.25  # of the crown's height: the band that forms an incisal edge
TIP_DEPTH = 0.3  # mm
MIN_EDGE_ALIGNMENT = np.cos(np.radians(60))
OCCLUSAL = np.array([0.0, 0.0, 1.0])


@dataclass(frozen=True)
class ToothMeasurement:
    """The position and size of one crown, in mm. The axes are orthogonal unit vectors.

    Attributes:
        centroid: the centroid of the crown's surface.
        tip: the center of the crown's most occlusal points.
        axes: (3, 3), with the rows mesial, buccal and occlusal.
        width: the extent along the mesial axis.
        height: the extent along the occlusal axis of the middle third of the buccal half.
    """

    centroid: np.ndarray
    tip: np.ndarray
    axes: np.ndarray
    width: float
    height: float


@dataclass(frozen=True)
class CrownSurface:
    """A crown's `points`, and its area-weighted `centroid` and mean `normal`."""

    points: np.ndarray
    centroid: np.ndarray
    normal: np.ndarray


def measure_crowns(crowns: dict[int, CrownSurface]) -> dict[int, ToothMeasurement]:
    """Measure `crowns`, by tooth index. Crowns with fewer than `MIN_POINT_COUNT` points are omitted."""
    measurements = {}
    for tooth_index, crown in crowns.items():
        offsets = crown.points - crown.centroid
        offsets = offsets[np.linalg.norm(offsets, axis=1) < MAX_TOOTH_RADIUS]
        if len(offsets) < MIN_POINT_COUNT:
            continue
        axes = _compute_axes(tooth_index, offsets, crown.normal, _compute_arch_tangent(tooth_index, crowns))
        mesial, buccal, occlusal = axes @ offsets.T
        is_central = np.abs(mesial - (mesial.min() + mesial.max()) / 2) <= np.ptp(mesial) / 6
        margin = occlusal[is_central & (buccal >= 0)]
        height = occlusal.max() - (margin if len(margin) else occlusal).min()
        tip = crown.centroid + offsets[occlusal >= occlusal.max() - TIP_DEPTH].mean(0)
        measurements[tooth_index] = ToothMeasurement(crown.centroid, tip, axes, float(np.ptp(mesial)), float(height))
    return measurements


def measure_arch(teeth: dict[int, ToothMeasurement]) -> dict[str, float | None]:
    """Return the intercanine width, the intermolar width and the arch length; None where a tooth is absent."""
    canines = [teeth[index].tip for index in CANINES if index in teeth]
    molars = [teeth[index].centroid for index in FIRST_MOLARS if index in teeth]
    incisors = [teeth[index].tip for index in CENTRAL_INCISORS if index in teeth]
    length = None
    if len(molars) == 2 and incisors:
        anterior = _normalize(np.cross(OCCLUSAL, molars[1] - molars[0]))
        length = float(abs((np.mean(incisors, 0) - molars[0]) @ anterior))
    return {
        "intercanine_width_mm": float(np.linalg.norm(canines[0] - canines[1])) if len(canines) == 2 else None,
        "intermolar_width_mm": float(np.linalg.norm(molars[0] - molars[1])) if len(molars) == 2 else None,
        "arch_length_mm": length,
    }


def _compute_arch_tangent(tooth_index: int, crowns: dict[int, CrownSurface]) -> np.ndarray:
    """Return the template's tangent toward higher tooth indices, rotated to fit the nearest tooth on each side."""
    arcs = compute_arc_positions()
    first = max((index for index in crowns if index < tooth_index), default=tooth_index)
    last = min((index for index in crowns if index > tooth_index), default=tooth_index)
    points = evaluate_arch_curve(arcs[[tooth_index - 1] * 2 + [first - 1, last - 1]] + [-1, 1, 0, 0]) @ [1, 1j]
    tangent, chord = points[1] - points[0], (crowns[last].centroid - crowns[first].centroid)[:2] @ [1, 1j]
    if chord:
        tangent *= chord / (points[3] - points[2])
    return _normalize(np.array([tangent.real, tangent.imag, 0]))


def _compute_axes(tooth_index: int, offsets: np.ndarray, normal: np.ndarray, tangent: np.ndarray) -> np.ndarray:
    # The mean normal is perpendicular to the gingival margin, but an exposed proximal surface tilts it along the arch.
    occlusal = normal - (normal @ tangent) * tangent
    occlusal = _normalize(occlusal) if occlusal @ OCCLUSAL > 0 else OCCLUSAL
    if tooth_index in INCISORS:  # often rotated, which the incisal edge shows
        heights = offsets @ occlusal
        edge = offsets[heights >= heights.max() - EDGE_FRACTION * np.ptp(heights)]
        edge = edge - np.outer(edge @ occlusal, occlusal)
        direction = np.linalg.svd(edge - edge.mean(0), full_matrices=False)[2][0]
        if len(edge) > 2 and abs(direction @ tangent) > MIN_EDGE_ALIGNMENT:
            tangent = direction * np.sign(direction @ tangent)
    mesial = tangent if tooth_index <= TEETH_PER_JAW // 2 else -tangent
    return np.stack([mesial, np.cross(occlusal, tangent), occlusal])


def _normalize(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), 1e-12)
