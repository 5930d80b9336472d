"""Convert a scan to network input: uniform surface samples in mm, and the query points to label."""

import numpy as np
import torch

from monai_ext.data.readers.teeth.labels import JawLabels
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.normals import estimate_normals
from monai_ext.ops.points.sampling import Cloud
from monai_ext.ops.points.triangles import build_tangent_triangles, compute_face_cloud, sample_triangles
from monai_ext.ops.teeth.arch import convert_to_tooth_indices, fit_pose_to_labels
from monai_ext.utils.errors import InputError

WIDTH_RANGE_MM = (20.0, 130.0)  # from two molars to a jaw on its base
MAX_AREA = 60_000.0  # mm²; a jaw on a closed base has a third of this
MAX_RADIUS = 90.0  # mm from the center; farther faces are scan artifacts
MIN_VERTICES = 100
MIN_REFERENCED_FRACTION = 0.75
PCA_SPACING = 0.3


def center_vertices(mesh: Mesh, scale: float = 1.0) -> torch.Tensor:
    """Return the vertices in mm relative to their median, as float32. Raises `InputError` for an implausible size."""
    if not (isinstance(scale, int | float) and scale > 0):
        raise InputError(f"scale must be a positive number of mm per unit, got {scale!r}")
    if len(mesh.vertices) < MIN_VERTICES:
        raise InputError(f"mesh has {len(mesh.vertices)} vertices, expected at least {MIN_VERTICES}")
    sample = mesh.vertices[:: max(1, len(mesh.vertices) // 20_000)]
    center = np.median(sample, axis=0)
    sample = (sample - center) * scale
    distances = np.linalg.norm(sample, axis=1)
    inliers = sample[distances <= 3 * np.median(distances)]  # exclude distant outliers
    width = np.ptp(inliers @ np.linalg.eigh(np.cov(inliers.T))[1], axis=0).max()
    if not WIDTH_RANGE_MM[0] <= width <= WIDTH_RANGE_MM[1]:
        raise InputError(
            f"mesh width is {width:.3g}, expected {WIDTH_RANGE_MM[0]:.0f} to {WIDTH_RANGE_MM[1]:.0f} mm for a whole "
            "or partial jaw; set scale to the mm per unit of the file, such as 10 for cm"
        )
    return torch.from_numpy(((mesh.vertices - center) * scale).clip(-1000, 1000).astype(np.float32))


def sample_jaw(mesh: Mesh, spacing: float, scale: float = 1.0, normals: str = "mesh") -> tuple[Cloud, Cloud]:
    """Return surface samples `spacing` mm apart, and the queries: the face centroids, or the points of a cloud."""
    if normals not in ("mesh", "pca"):
        raise InputError(f"normals must be mesh or pca, got {normals!r}")
    vertices = center_vertices(mesh, scale)
    if not len(mesh.faces):
        downsampled = estimate_normals(vertices, PCA_SPACING)
        downsampled.area = downsampled.area.clamp_max(10)  # limit the area of isolated outliers
        queries = downsampled[nearest_neighbours(downsampled.pos, vertices, 1)[1][:, 0]]
        queries.pos = vertices
        return _sample_surface(build_tangent_triangles(downsampled), downsampled, spacing), queries
    if (used_count := np.count_nonzero(np.bincount(mesh.faces.ravel()))) < MIN_REFERENCED_FRACTION * len(vertices):
        raise InputError(
            f"faces reference only {used_count:,} of {len(vertices):,} vertices; the file may be truncated"
        )
    triangles = vertices[torch.from_numpy(mesh.welded_faces)]
    queries = compute_face_cloud(triangles)
    surface = _sample_surface(triangles, queries, spacing)
    if normals == "pca":
        downsampled = estimate_normals(surface.pos, PCA_SPACING)
        for cloud in (surface, queries):
            estimated = downsampled.normal[nearest_neighbours(downsampled.pos, cloud.pos, 1)[1][:, 0]]
            cloud.normal = estimated * (estimated * cloud.normal).sum(1, keepdim=True).sign()
    return surface, queries


def _sample_surface(triangles: torch.Tensor, faces: Cloud, spacing: float) -> Cloud:
    is_near = faces.pos.norm(dim=1) < MAX_RADIUS
    area = float(faces.area[is_near].sum())
    if not 50 < area < MAX_AREA:
        raise InputError(f"surface area is {area:,.0f} mm², expected 50 to {MAX_AREA:,.0f} mm² for a jaw")
    return sample_triangles(triangles[is_near], spacing)


def get_query_labels(mesh: Mesh, labels: JawLabels) -> torch.Tensor:
    """Return the tooth index of each `sample_jaw` query. Without face labels, a face has its vertices' median."""
    if labels.faces is not None or not len(mesh.faces):
        return torch.from_numpy(convert_to_tooth_indices(labels.vertices if labels.faces is None else labels.faces))
    return torch.from_numpy(np.sort(convert_to_tooth_indices(labels.vertices)[mesh.faces], axis=1)[:, 1].copy())


def compute_queries(mesh: Mesh, scale: float = 1.0) -> Cloud:
    """Return only the queries of `sample_jaw`."""
    if not len(mesh.faces):
        return sample_jaw(mesh, 1.0, scale)[1]
    return compute_face_cloud(center_vertices(mesh, scale)[torch.from_numpy(mesh.welded_faces)])


def compute_label_alignment(mesh: Mesh, labels: JawLabels, scale: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the vertices from `center_vertices`, and their 4x4 transform to the arch frame, fitted to `labels`."""
    pose = fit_pose_to_labels(compute_queries(mesh, scale), get_query_labels(mesh, labels))
    return center_vertices(mesh, scale), pose
