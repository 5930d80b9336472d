"""The mesh container, and triangulation of polygons and triangle strips."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from monai_ext.data.readers.teeth.parsing import check_counts, stack_columns
from monai_ext.ops.points.triangles import find_first_occurrences, unify_winding

__all__ = ["Mesh"]


@dataclass
class Mesh:
    """Vertices in file order, and triangles unless it is a point cloud.

    Attributes:
        vertices: positions (V, 3), float64.
        faces: vertex indices (F, 3). A polygon becomes a triangle fan, and each triangle has the polygon's values.
        vertex_arrays: the file's other per-vertex arrays, by name. Colors are stored as ``rgb``.
        face_arrays: the per-triangle arrays, by name.
        polygons: (F,), the index of each triangle's source polygon or strip; None if all polygons are triangles.
    """

    vertices: np.ndarray
    faces: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    vertex_arrays: dict[str, np.ndarray] = field(default_factory=dict)
    face_arrays: dict[str, np.ndarray] = field(default_factory=dict)
    polygons: np.ndarray | None = None

    @cached_property
    def welded_faces(self) -> np.ndarray:
        """The faces with consistent winding, and with each duplicate vertex replaced by its first occurrence."""
        return unify_winding(self.vertices, find_first_occurrences(self.vertices)[self.faces])

    def add_polygons(self, corners: np.ndarray, sizes: np.ndarray, arrays: dict[str, np.ndarray]) -> None:
        """Set the faces from vertex indices `corners` (flat or 2D), polygon `sizes` and per-polygon `arrays`."""
        if corners.shape[1:] == (3,):
            self.faces, self.face_arrays = stack_columns(corners.T, np.int64), arrays
            return
        if len(corners) == 3 * len(sizes) and (sizes == 3).all():
            self.faces, self.face_arrays = corners.reshape(-1, 3).astype(np.int64, copy=False), arrays
            return
        self.polygons, offset, rank = _enumerate_triangles(corners, sizes)
        self.faces = corners.ravel()[np.stack([offset, offset + rank + 1, offset + rank + 2], 1)].astype(np.int64)
        self.face_arrays = {name: rows[self.polygons] for name, rows in arrays.items()}

    def add_strips(self, corners: np.ndarray, sizes: np.ndarray, arrays: dict[str, np.ndarray]) -> None:
        """Append triangle strips, given as in `add_polygons`. Only arrays that the polygons also have are kept."""
        strip, offset, rank = _enumerate_triangles(corners, sizes)
        odd = rank % 2  # odd triangles have reversed winding
        faces = corners[(offset + rank)[:, None] + np.stack([odd, 1 - odd, np.full_like(odd, 2)], 1)].astype(np.int64)
        is_valid = (faces != np.roll(faces, 1, 1)).all(1)  # strips contain degenerate triangles
        arrays = {name: rows[strip[is_valid]] for name, rows in arrays.items()}
        polygons = np.arange(len(self.faces)) if self.polygons is None else self.polygons
        if len(self.faces):
            previous = self.face_arrays
            arrays = {name: np.concatenate([previous[name], arrays[name]]) for name in arrays if name in previous}
        self.faces, self.face_arrays = np.concatenate([self.faces, faces[is_valid]]), arrays
        self.polygons = np.r_[polygons, polygons.max(initial=-1) + 1 + strip[is_valid]]


def _enumerate_triangles(corners: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each triangle's polygon or strip index, that element's offset in `corners`, and its rank within it."""
    if sizes.sum() != corners.size or (sizes < 0).any():
        raise ValueError(f"face list is truncated or corrupt: expected {sizes.sum()} indices, got {corners.size}")
    counts = (sizes - 2).clip(0)
    check_counts(0, int(counts.sum()))
    element = np.arange(len(sizes)).repeat(counts)
    return element, (sizes.cumsum() - sizes)[element], np.arange(len(element)) - (counts.cumsum() - counts)[element]
