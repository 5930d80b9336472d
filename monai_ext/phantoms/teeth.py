"""Synthetic dental arches with missing teeth and crowding, at any density."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from monai_ext.data import write_csv, write_json
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.writers.teeth import write_mesh
from monai_ext.ops.teeth.arch import CROWN_WIDTHS, FDI, JAWS, compute_arc_positions, evaluate_arch_curve

__all__ = ["arch_phantom", "write_teeth_phantoms"]

# Crown sizes in mm, from the central incisor to the third molar. WIDTHS (by jaw) is along the arch, DEPTHS across it.
WIDTHS = CROWN_WIDTHS + np.array([[-1.5], [1.5]]) * [1, 0.3, 0.3, 0, 0, -0.2, -0.2, 0]
DEPTHS = np.array([5.5, 5.5, 7.0, 8.0, 8.5, 10.5, 10.0, 9.5])
HEIGHTS = np.array([7.0, 6.5, 7.5, 5.5, 5.0, 4.5, 4.0, 3.5])


def arch_phantom(
    jaw: str = "lower",
    seed: int = 0,
    spacing: float = 0.6,
    missing: Collection[int] = (18, 28, 38, 48),
    crowding: float = 0.3,
    posed: bool = True,
) -> tuple[Mesh, np.ndarray]:
    """Generate a jaw mesh in mm and its vertices' FDI numbers: crowns without undercuts, on a gingival ridge.

    Args:
        jaw: ``lower``, or ``upper``, which has wider incisors and a wider ridge.
        seed: determines the arch width, the tooth sizes and positions, and the pose, independently of `spacing`.
        spacing: the vertex spacing in mm; 0.6 gives about 8,000 vertices and 0.12 about 200,000.
        missing: the FDI numbers of the teeth to omit.
        crowding: from 0 to 1, the amount by which the anterior teeth are displaced and rotated.
        posed: apply a random rotation and translation. Otherwise the mesh is in the arch frame.
    """
    rng, upper = np.random.default_rng(seed), JAWS.index(jaw)
    tooth_scale, arch_scale = rng.uniform(0.93, 1.07), rng.uniform(0.93, 1.05) + 0.06 * upper
    widths = WIDTHS[upper] * tooth_scale * rng.uniform(0.95, 1.05, 8)
    arcs, tooth_types = compute_arc_positions(widths * (1 - 0.08 * crowding)), np.r_[7:-1:-1, 0:8]
    centers = evaluate_arch_curve(arcs) * [arch_scale, 1]
    tangents = (evaluate_arch_curve(arcs + 0.5) - evaluate_arch_curve(arcs - 0.5)) * [arch_scale, 1]
    heading = np.arctan2(tangents[:, 1], tangents[:, 0])
    perturbation = crowding * np.where(tooth_types < 3, 1, 0.3) * rng.uniform(-1, 1, (2, 16))
    centers += 2.5 * perturbation[0, :, None] * np.stack([-np.sin(heading), np.cos(heading)], 1)
    heading += 0.5 * perturbation[1]
    rotation, translation = Rotation.random(random_state=rng), rng.uniform(-50, 50, 3)

    present = np.flatnonzero(~np.isin(FDI[upper, 1:], list(missing)))
    ends = np.abs(arcs[[1 if 0 not in present else 0, 14 if 15 not in present else 15]]) + 3
    ridge = evaluate_arch_curve(np.linspace(-ends[0], ends[1], 400)) * [arch_scale, 1]
    xs, ys = (np.arange(low - 12, high + 12, spacing) for low, high in zip(ridge.min(0), ridge.max(0), strict=True))
    plane = np.stack(np.meshgrid(xs, ys, indexing="ij"), 2).reshape(-1, 2)
    ridge_distance = cKDTree(ridge).query(plane, distance_upper_bound=9 + 1.5 * upper)[0]
    is_on_ridge = np.isfinite(ridge_distance)
    plane, gingiva = plane[is_on_ridge], -3 - (0.09 - 0.03 * upper) * ridge_distance[is_on_ridge] ** 2
    height, labels = gingiva.copy(), np.zeros(len(plane), np.int64)
    for tooth_index in present:
        cos, sin, tooth_type = np.cos(heading[tooth_index]), np.sin(heading[tooth_index]), tooth_types[tooth_index]
        offsets = (plane - centers[tooth_index]) @ [[cos, -sin], [sin, cos]]
        along, across = (offsets * 2 / [widths[tooth_type], tooth_scale * DEPTHS[tooth_type]]).T
        crown = _compute_crown_height(along, across, tooth_type)
        is_higher = (crown > 0) & (gingiva + crown > height)
        height[is_higher], labels[is_higher] = (gingiva + crown)[is_higher], FDI[upper, tooth_index + 1]

    index = np.where(is_on_ridge, is_on_ridge.cumsum() - 1, -1).reshape(len(xs), len(ys))
    a, b, c, d = index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]
    faces = np.stack([a, b, c, a, c, d], 2).reshape(-1, 3)
    vertices = np.c_[plane, height]
    return Mesh(rotation.apply(vertices) + translation if posed else vertices, faces[(faces >= 0).all(1)]), labels


def _compute_crown_height(along: np.ndarray, across: np.ndarray, tooth_type: int) -> np.ndarray:
    """Return the height above the gingiva at the crown coordinates `along` and `across`, which span -1 to 1."""
    profile = np.sqrt((1 - np.abs(along) ** 3 - np.abs(across) ** 3).clip(0))
    if tooth_type < 3:  # an incisal edge, or a canine's cusp
        return HEIGHTS[tooth_type] * profile * (1 - 0.4 * np.abs(across) - 0.3 * (tooth_type == 2) * np.abs(along))
    fissures = np.exp(-((across / 0.3) ** 2)) + (tooth_type > 4) * np.exp(-((along / 0.25) ** 2))
    return HEIGHTS[tooth_type] * profile * (1 - 0.2 * fissures)


def write_teeth_phantoms(folder: Path, patients: int = 15, seed: int = 0) -> Path:
    """Write one jaw per patient to `folder`, as PLY and 3DTeethSeg JSON, and return the path of the case list.

    Every fifth patient is in the test split.
    """
    rng, rows = np.random.default_rng(seed), []
    for patient in range(patients):
        jaw, teeth = JAWS[patient % 2], FDI[patient % 2, 1:]
        missing = [*rng.choice(teeth[1:-1], rng.integers(3)), *teeth[[0, -1]][rng.random(2) < 0.8]]
        mesh, labels = arch_phantom(jaw, 1_000_000 * seed + patient, 0.7, missing, rng.uniform(0.3, 1))
        name = f"phantom{patient:02}_{jaw}"
        write_mesh(folder / f"{name}.ply", mesh)
        write_json(folder / f"{name}.json", {"jaw": jaw, "labels": labels.tolist()})
        split = "test" if patient % 5 == 4 else "train"
        rows.append({"image": f"{name}.ply", "patient": f"phantom{patient:02}", "split": split})
    write_csv(folder / "cases.csv", rows)
    return folder / "cases.csv"
