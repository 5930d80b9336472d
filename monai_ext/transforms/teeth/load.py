"""Load a jaw and its labels, and align it for training."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from monai.transforms import Transform

from monai_ext.data.readers.teeth.label_numbering import check_numbering
from monai_ext.data.readers.teeth.label_positions import mask_misplaced_labels
from monai_ext.data.readers.teeth.labels import Numbering, extract_mesh_labels, read_jaw_labels
from monai_ext.data.readers.teeth.lookup import read_mesh
from monai_ext.data.views.teeth import center_vertices, compute_queries, get_query_labels, sample_jaw
from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.rigid import transform_points
from monai_ext.ops.points.sampling import Cloud, weighted_sample
from monai_ext.ops.points.triangles import map_into_triangles
from monai_ext.ops.teeth.arch import (
    compute_crown_direction,
    compute_tooth_boxes,
    compute_tooth_means,
    fit_pose_to_labels,
    is_in_crown_region,
    project_onto_arch,
)
from monai_ext.ops.teeth.top_view import VIEW_SPACING, compute_normal_sign
from monai_ext.utils.errors import InputError

__all__ = ["AlignJawd", "LoadJawLabelsd", "LoadJawd"]

Item = Mapping[Hashable, Any]
MAX_QUERIES = 40_000
BORDER_NEIGHBOR_COUNT = 7


class LoadJawd(Transform):
    """Read the scan at the path ``image`` into ``mesh``, and replace ``image`` with the inferers' input tensor.

    The tensor is (7, N); each column is a position in mm, a normal and an area. Uniform surface samples come first,
    followed by the queries, whose area is 0: the face centroids, or the points of a cloud without faces.

    Args:
        spacing: the network's point spacing, in mm.
        scale: millimeters per unit of the file.
        normals: ``mesh`` uses the face normals if there are faces; ``pca`` always estimates the normals.
    """

    def __init__(self, spacing: float = 0.8, scale: float = 1.0, normals: str = "mesh") -> None:
        self.spacing, self.scale, self.normals = spacing, scale, normals

    def __call__(self, data: Item) -> dict[Hashable, Any]:
        path = Path(data["image"])
        mesh = data["mesh"] if "mesh" in data else read_mesh(path)
        with _prefix_input_errors(path):
            surface, queries = sample_jaw(mesh, max(self.spacing / 2, min(self.spacing, 0.2)), self.scale, self.normals)
        queries.area = torch.zeros_like(queries.area)
        image = torch.cat([surface.rows(), queries.rows()]).T
        return {**data, "path": path, "mesh": mesh, "mm_per_unit": self.scale, "image": image}


class LoadJawLabelsd(Transform):
    """Read the scan into ``mesh``, and `JawLabels` into ``label``, from the file at ``label`` or else from the scan.

    A tooth whose labels are scattered, out of order, repeated or of the other jaw is logged and left unlabeled. In a
    separate label file, which may belong to another scan, it raises `InputError` unless `misplaced_labels` is
    ``ignore``. Scoring requires `keep_transposed`, since it would otherwise exclude the teeth that are hardest to
    number. Labels that are valid as both FDI and Universal numbers raise `InputError` if the crowns' widths fit the
    other system. Apply this transform before `LoadJawd`, with the same `scale`. See `read_jaw_labels` for the rest.
    """

    def __init__(
        self,
        numbering: Numbering = "auto",
        palette: Mapping[str, int] | None = None,
        array: str | None = None,
        scale: float = 1.0,
        keep_transposed: bool = False,
        misplaced_labels: str = "error",
    ) -> None:
        if misplaced_labels not in ("error", "ignore"):
            raise InputError(f"misplaced_labels must be error or ignore, got {misplaced_labels!r}")
        self.read_options = numbering, palette, array
        self.check_options, self.is_strict = (scale, keep_transposed), misplaced_labels == "error"

    def __call__(self, data: Item) -> dict[Hashable, Any]:
        path, mesh = Path(data["image"]), read_mesh(data["image"])
        if "label" in data:
            labels = read_jaw_labels(data["label"], mesh, *self.read_options)
        else:
            labels = extract_mesh_labels(path, mesh, *self.read_options)
        source = Path(data.get("label", path))
        with _prefix_input_errors(path):
            labels = mask_misplaced_labels(source, mesh, labels, *self.check_options, self.is_strict and source != path)
            labels = check_numbering(source, mesh, labels, self.check_options[0])
        return {**data, "mesh": mesh, "label": labels}


@contextmanager
def _prefix_input_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


class AlignJawd(Transform):
    """Transform a labeled jaw to the arch frame using its labels, and keep only the tables that `RandJawCropd` needs.

    The tables are ``surface``, ``queries`` and ``outline``, a sparse sample for the pose views. Their columns are the
    position, normal, area, tooth index, arc position, distance to the nearest tooth, and a label boundary flag.

    Args:
        scale: millimeters per unit of the file, as in `LoadJawd`.
        facts_only: return only ``upper``, ``numbering`` and the teeth's ``slots`` (tooth indices), ``centres`` and
            ``boxes``, to validate a case list. `LoadJawd` is not required then.
    """

    def __init__(self, scale: float = 1.0, facts_only: bool = False) -> None:
        self.scale, self.facts_only = scale, facts_only

    def __call__(self, data: Item) -> dict[Hashable, Any]:
        mesh, labels = data["mesh"], data["label"]
        faces, tooth_indices = compute_queries(mesh, self.scale), get_query_labels(mesh, labels)
        if not (tooth_indices > 0).any():
            raise InputError("no face has a tooth label on the majority of its vertices")
        pose = fit_pose_to_labels(faces, tooth_indices)
        faces = faces.moved(pose)
        present, boxes = compute_tooth_boxes(faces.pos, tooth_indices)
        if compute_crown_direction(faces, tooth_indices)[2] < 0:
            raise InputError("tooth numbers are reversed: left and right are swapped, or the mesh is mirrored")
        summary: dict[Hashable, Any] = {
            "upper": labels.jaw == "upper",
            "slots": present.numpy(),
            "boxes": boxes.numpy(),
        }
        if self.facts_only:
            numbering = "assumed" if labels.is_numbering_assumed else labels.numbering
            centers = compute_tooth_means(faces, tooth_indices)[1].pos.numpy()
            return {**summary, "centres": centers, "numbering": numbering}

        cloud = Cloud.from_rows(data["image"].T).moved(pose)
        surface, queries = cloud[cloud.area > 0], cloud[cloud.area == 0]
        if compute_normal_sign(surface.pos, surface.normal) < 0:
            surface.normal, queries.normal = -surface.normal, -queries.normal
        generator = torch.Generator().manual_seed(0)
        kept = weighted_sample(torch.zeros(len(queries)), MAX_QUERIES // 2, generator)
        queries, tooth_indices = queries[kept], tooth_indices[kept]
        if len(mesh.faces):  # add a query at a random position on each face, to simulate a denser scan
            corners = torch.from_numpy(mesh.faces)[kept]
            unit_samples = torch.rand(len(kept), 2, generator=generator)
            positions = map_into_triangles(center_vertices(mesh, self.scale)[corners], unit_samples)
            extra_queries = replace(queries, pos=transform_points(positions, pose))
            queries = Cloud.from_rows(torch.cat([queries.rows(), extra_queries.rows()]))
            tooth_indices = tooth_indices.repeat(2)
        view_samples = surface.pooled(VIEW_SPACING)[0]
        tables = _build_tables(queries, tooth_indices, surface[is_in_crown_region(surface.pos)], view_samples)
        return {"upper": summary["upper"], **dict(zip(("queries", "surface", "outline"), tables, strict=True))}


def _build_tables(queries: Cloud, tooth_indices: torch.Tensor, *unlabeled_clouds: Cloud) -> list[torch.Tensor]:
    tooth_points = queries[tooth_indices > 0].thinned(1.0)[0].pos
    tables = []
    for cloud in (queries, *unlabeled_clouds):
        voxels, parent = cloud.thinned(1.0)
        arc_positions = torch.from_numpy(project_onto_arch(voxels.pos.numpy())[0]).float()[parent]
        tooth_distances = nearest_neighbours(tooth_points, voxels.pos, 1)[0][parent, 0]
        if cloud is queries:
            neighbor_labels = tooth_indices[nearest_neighbours(queries.pos, queries.pos, BORDER_NEIGHBOR_COUNT)[1]]
            labels, is_border = tooth_indices, (neighbor_labels != tooth_indices[:, None]).any(1)
        else:
            labels, is_border = torch.zeros(len(cloud), dtype=torch.long), torch.zeros(len(cloud))
            is_near = tooth_distances < 3
            labels[is_near] = tooth_indices[nearest_neighbours(queries.pos, cloud.pos[is_near], 1)[1][:, 0]]
        table = torch.cat([cloud.rows(), torch.stack([labels, arc_positions, tooth_distances, is_border], 1)], 1)
        tables.append(table[(tooth_indices >= 0) & is_in_crown_region(cloud.pos)] if cloud is queries else table)
    return tables
