"""Detect tooth labels at implausible positions."""

from dataclasses import replace

import numpy as np
import torch

from monai_ext.data.readers.teeth.labels import MAX_OUTLIER_FRACTION, JawLabels, warn_once
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.views.teeth import center_vertices
from monai_ext.ops.points.rigid import fit_rigid, transform_points
from monai_ext.ops.teeth.arch import MAX_TOOTH_RADIUS, convert_to_tooth_indices, get_template_centers, project_onto_arch
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

MAX_MISPLACED_FRACTION = 0.25  # of the teeth
ORDER_TOLERANCE = 2.0  # mm; in 147 real jaws, consecutive teeth are at least 3.5 mm apart along the arch


def mask_misplaced_labels(
    source: StrPath,
    mesh: Mesh,
    labels: JawLabels,
    scale: float = 1.0,
    keep_transposed: bool = False,
    strict: bool = False,
) -> JawLabels:
    """Return `labels` with -1 for vertices far from their tooth, and for teeth that are scattered or out of order.

    If `keep_transposed`, teeth that are only out of order are logged and kept, since real teeth can be transposed.
    If `strict`, raise `InputError` for any such tooth, and for the `errors` of `labels`.
    """
    points, numbers = center_vertices(mesh, scale).numpy(), labels.vertices
    teeth = np.unique(numbers[numbers > 0])
    if not len(teeth):
        raise InputError("no vertex has a tooth label")
    teeth = teeth[convert_to_tooth_indices(teeth).argsort()]
    centers, is_ignored = np.empty((len(teeth), 3), np.float32), np.zeros(len(numbers), bool)
    is_misplaced = np.zeros(len(teeth), bool)
    for index, tooth in enumerate(teeth):
        vertex_indices = np.flatnonzero(numbers == tooth)
        centers[index] = np.median(points[vertex_indices], axis=0)
        is_ignored[vertex_indices] = np.linalg.norm(points[vertex_indices] - centers[index], axis=1) > MAX_TOOTH_RADIUS
        is_misplaced[index] = is_ignored[vertex_indices].mean() > MAX_OUTLIER_FRACTION
    is_scattered = is_misplaced.copy()
    if not is_misplaced.all():
        is_misplaced[~is_misplaced] = _find_out_of_order(
            centers[~is_misplaced], convert_to_tooth_indices(teeth[~is_misplaced])
        )
    misplaced = teeth[is_misplaced].tolist()
    if is_misplaced.mean() > MAX_MISPLACED_FRACTION:
        raise InputError(
            f"labels {misplaced} are scattered or out of order; check that {source} matches the scan's vertex order"
        )
    errors = [*labels.errors, *([f"labels {misplaced} are scattered or out of order"] if misplaced else [])]
    if strict and errors:
        raise InputError(
            f"{' and '.join(errors)} in {source}; correct them, or set misplaced_labels=ignore to omit those teeth"
        )
    if keep_transposed and (transposed := teeth[is_misplaced & ~is_scattered].tolist()):
        warn_once(f"{source}: labels {transposed} are out of order along the arch; scoring them unchanged.")
        misplaced = teeth[is_scattered].tolist()
    if misplaced:
        warn_once(f"{source}: ignoring labels {misplaced}, which are scattered or out of order.")
    elif is_ignored.any():
        warn_once(f"{source}: ignoring {is_ignored.sum()} labels over {MAX_TOOTH_RADIUS:g} mm from their tooth.")
    else:
        return labels
    is_ignored |= np.isin(numbers, misplaced)
    faces = labels.faces
    if faces is not None:
        faces = np.where(np.isin(faces, misplaced) | (is_ignored[mesh.faces].any(1) & (faces > 0)), -1, faces)
    return replace(labels, vertices=np.where(is_ignored, -1, numbers), faces=faces, errors=[])


def _find_out_of_order(centers: np.ndarray, tooth_indices: np.ndarray) -> np.ndarray:
    positions, template = torch.from_numpy(centers), get_template_centers(torch.from_numpy(tooth_indices))
    weights = torch.ones(len(tooth_indices))
    for _ in range(5):  # iterative reweighting, so that misplaced teeth do not bias the fit
        aligned = transform_points(positions, fit_rigid(positions, template, weights))
        weights = 1 / (1 + (aligned - template).square().sum(1) / MAX_TOOTH_RADIUS**2) ** 2
    arc_positions = project_onto_arch(aligned.numpy())[0]
    return np.abs(arc_positions - np.sort(arc_positions)) > ORDER_TOLERANCE
