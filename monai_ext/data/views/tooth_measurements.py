"""Measure the teeth of a labeled scan, in the scan's own coordinates."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_ext.data.readers.teeth.labels import JawLabels
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.views.teeth import center_vertices, compute_queries, get_query_labels
from monai_ext.ops.teeth.arch import (
    FDI,
    JAWS,
    TEETH_PER_JAW,
    compute_tooth_means,
    convert_to_tooth_indices,
    fit_pose_to_labels,
)
from monai_ext.ops.teeth.measurements import CrownSurface, measure_arch, measure_crowns
from monai_ext.ops.teeth.notation import convert_to_universal, format_palmer

__all__ = ["JawMeasurements", "measure_jaw"]

VECTOR_NAMES = ("centroid", "mesial", "buccal", "occlusal")
TOOTH_COLUMNS = (
    *("fdi", "universal", "palmer", "width_mm", "height_mm"),
    *(f"{name}_{axis}" for name in VECTOR_NAMES for axis in "xyz"),
    "touches_boundary",
)
MIN_BOUNDARY_LENGTH = 2.0  # mm on one crown; the small holes of a scan have less
ARCH_LANDMARKS = (1, 3, 6)  # the second digits of the FDI numbers that the arch's measurements use


@dataclass(frozen=True)
class JawMeasurements:
    """The measurements of one jaw.

    Attributes:
        teeth: a row per tooth: its ``fdi``, ``universal`` and ``palmer`` names, the mesiodistal ``width_mm``, the
            crown's ``height_mm``, and in the mesh's coordinates its centroid and its mesial, buccal and occlusal axes.
            ``touches_boundary`` is whether the mesh ends on the crown, which may then be cut; None for a point cloud.
        arch: ``intercanine_width_mm``, ``intermolar_width_mm`` and ``arch_length_mm``; None where a tooth is absent.
    """

    teeth: list[dict[str, Any]]
    arch: dict[str, float | None]

    @property
    def arch_touches_boundary(self) -> bool | None:
        """Whether a central incisor, canine or first molar may be cut; None if that is unknown or `arch` is empty."""
        if all(value is None for value in self.arch.values()) or self.teeth[0]["touches_boundary"] is None:
            return None
        return any(tooth["touches_boundary"] for tooth in self.teeth if tooth["fdi"] % 10 in ARCH_LANDMARKS)


def measure_jaw(mesh: Mesh, labels: JawLabels, scale: float = 1.0) -> JawMeasurements:
    """Measure the teeth and the arch of `mesh`, which has `scale` millimeters per unit."""
    query_indices, vertex_indices = get_query_labels(mesh, labels), convert_to_tooth_indices(labels.vertices)
    if not (query_indices > 0).any():
        return JawMeasurements([], measure_arch({}))
    queries = compute_queries(mesh, scale)
    pose = fit_pose_to_labels(queries, query_indices)
    present, means = compute_tooth_means(queries.moved(pose), query_indices)
    rotation, translation = pose[:3, :3].double().numpy(), pose[:3, 3].double().numpy()
    centered = center_vertices(mesh, scale).double().numpy()
    vertices = centered @ rotation.T + translation
    sign = 1 if means.normal[:, 2].sum() >= 0 else -1  # normals may point inward
    teeth = measure_crowns(
        {
            index: CrownSurface(vertices[vertex_indices == index], centroid, sign * normal)
            for index, centroid, normal in zip(present.tolist(), means.pos.numpy(), means.normal.numpy(), strict=True)
        }
    )
    center, rows = np.median(mesh.vertices - centered / scale, axis=0), []
    boundary_lengths = _measure_boundary(mesh, vertex_indices) * scale
    for index, tooth in teeth.items():
        number = int(FDI[JAWS.index(labels.jaw), index])
        vectors = np.r_[(tooth.centroid - translation) @ rotation / scale + center, (tooth.axes @ rotation).ravel()]
        names = number, convert_to_universal(number), format_palmer(number)
        touches_boundary = bool(boundary_lengths[index] >= MIN_BOUNDARY_LENGTH) if len(mesh.faces) else None
        values = *names, tooth.width, tooth.height, *vectors.tolist(), touches_boundary
        rows.append(dict(zip(TOOTH_COLUMNS, values, strict=True)))
    return JawMeasurements(rows, measure_arch(teeth))


def _measure_boundary(mesh: Mesh, vertex_indices: np.ndarray) -> np.ndarray:
    """Return the length of the mesh's boundary edges within each tooth index, in the mesh's unit."""
    starts, ends = mesh.welded_faces.ravel(), np.roll(mesh.welded_faces, 1, 1).ravel()
    is_on_tooth = (vertex_indices[starts] > 0) & (vertex_indices[starts] == vertex_indices[ends])
    starts, ends = starts[is_on_tooth], ends[is_on_tooth]
    keys = np.minimum(starts, ends) * len(mesh.vertices) + np.maximum(starts, ends)
    keys, face_counts = np.unique(keys, return_counts=True)
    starts, ends = np.divmod(keys[face_counts == 1], len(mesh.vertices))
    lengths = np.linalg.norm(mesh.vertices[starts] - mesh.vertices[ends], axis=1)
    return np.bincount(vertex_indices[starts], lengths, TEETH_PER_JAW + 1)
