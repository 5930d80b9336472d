"""Random cropping and augmentation of an aligned jaw."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from scipy.spatial.transform import Rotation
from torch import Tensor

from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.sampling import Cloud, fovea_log_weights, weighted_sample
from monai_ext.ops.teeth.arch import TEETH_PER_JAW, compute_tooth_boxes
from monai_ext.ops.teeth.top_view import VIEW_PIXELS, render_top_view
from monai_ext.transforms.teeth.augment import (
    ARC_POSITION,
    BORDER,
    MIN_POINTS,
    TOOTH_DISTANCE,
    TOOTH_INDEX,
    build_base_rows,
    close_gap,
    remove_tooth,
    sample_prism_base,
)

__all__ = ["RandJawCropd"]

PREMOLAR_INDICES = ((5, 12), (4, 13))  # the first and the second premolars
WHOLE_ARCH_MM = 90


class RandJawCropd(Randomizable, Transform):
    """Sample a training item from the output of `AlignJawd`.

    A sequence of adjacent teeth is cropped. The augmentations trim the gingiva, add a model base, remove teeth with or
    without closing the gap, mirror, scale and rotate the crop, and add noise to the normals.

    The item has ``image`` (7, N); ``queries`` (Q, 7) with their ``label`` and loss ``weight``; the teeth's ``slots``
    (tooth indices) and ``boxes``; ``upper``; and the pose network's ``views`` and ``view_targets``.

    Args:
        teeth: the minimum and maximum number of teeth in a crop. A number above the jaw's selects the whole jaw.
        queries: the number of labeled query points.
        border_weight: the relative sampling weight of queries at a label boundary.
        views: the number of views for the pose network, each from a separate crop.
        augment: if False, only crop, as the thesis does, and simulate the error of an estimated pose.
        fovea: options of foveated resampling (section 5.3.2): the network's ``spacing``, the number of ``points`` to
            keep, ``sigma`` and ``floor`` for `fovea_log_weights`, and ``weighted_loss``, which also samples and
            weights the queries by the kernel. If ``sigma`` is None, there is no fovea.
    """

    def __init__(
        self,
        teeth: Sequence[int] = (4, 16),
        queries: int = 1500,
        border_weight: float = 3.0,
        views: int = 2,
        fovea: Mapping[str, Any] | None = None,
        augment: bool = True,
    ) -> None:
        self.teeth, self.queries, self.border_weight, self.views = teeth, queries, border_weight, views
        self.fovea, self.augment = fovea, augment

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        generator = torch.Generator().manual_seed(self.R.randint(2**31))
        tables = [data["surface"], data["queries"]]
        surface, queries = self._crop_tables(tables, self.teeth, self.augment, base_probability=0.15)
        # The estimated pose of a partial arch has a larger error.
        error_scale = 1.0 if np.ptp(queries[:, ARC_POSITION].numpy()) > WHOLE_ARCH_MM else 1.7
        tilt = Rotation.from_rotvec(self.R.normal(0, error_scale * np.radians([3, 4.5, 4.5]))).as_matrix()
        matrix = tilt @ self._sample_scaling() if self.augment else tilt
        translation = self.R.normal(0, error_scale * np.array([1.2, 2, 0.7]))
        surface, transformed_queries = (_transform_table(table, matrix, translation) for table in (surface, queries))
        label = queries[:, TOOTH_INDEX].long()
        if np.linalg.det(matrix) < 0:
            label = torch.where(label > 0, TEETH_PER_JAW + 1 - label, label)
        tooth_indices, boxes = compute_tooth_boxes(transformed_queries[:, :3], label)
        log_weights, query_count = torch.zeros(len(transformed_queries)), self.queries
        if self.fovea and self.fovea["sigma"]:
            cloud = Cloud.from_rows(surface).resampled(self.fovea["spacing"])
            kernel = (cloud.pos[self.R.randint(len(cloud))], self.fovea["sigma"], self.fovea["floor"])
            kept = weighted_sample(fovea_log_weights(cloud.pos, *kernel), self.fovea["points"], generator)
            surface = cloud[kept].rows()
            if self.fovea["weighted_loss"]:
                log_weights = fovea_log_weights(transformed_queries[:, :3], *kernel)
                # A larger fraction of the queries than of the surface would reach beyond the surface sample.
                query_count = min(query_count, len(queries) * len(kept) // len(cloud))
        query_indices = weighted_sample(
            log_weights + np.log(self.border_weight) * queries[:, BORDER], query_count, generator
        )
        sampled_queries = transformed_queries[query_indices]
        if self.augment and self.R.rand() < 0.25:
            sampled_queries[:, 3:6] = self._perturb_normals(surface, sampled_queries, generator)
        views = [self._sample_view(data["outline"]) for _ in range(self.views)]
        empty = torch.zeros(0, 3, VIEW_PIXELS, VIEW_PIXELS), torch.zeros(0, 4, VIEW_PIXELS // 2, VIEW_PIXELS // 2)
        images, targets = map(torch.stack, zip(*views, strict=True)) if views else empty
        return {
            "image": surface.T,
            "queries": sampled_queries,
            "label": label[query_indices],
            "weight": log_weights[query_indices].exp(),
            "slots": tooth_indices,
            "boxes": boxes,
            "upper": torch.tensor([data["upper"]]),
            "views": images,
            "view_targets": targets,
        }

    def _crop_tables(
        self, tables: list[Tensor], teeth: Sequence[int], augment: bool = True, base_probability: float = 0.0
    ) -> list[Tensor]:
        """Crop all `tables` alike, based on the last one.

        If `augment`, also remove teeth and trim the gingiva. A trimmed crop gets a model base with `base_probability`.
        """
        arrays = [table.numpy() for table in tables]  # NumPy has less overhead per operation
        if augment and self.R.rand() < 0.12:
            for tooth_index in PREMOLAR_INDICES[int(self.R.rand() < 0.3)]:
                arrays = close_gap(arrays, tooth_index) if self.R.rand() < 0.8 else arrays
        tooth_indices = np.maximum(arrays[-1][:, TOOTH_INDEX].astype(np.int64), 0)
        counts = np.bincount(tooth_indices)
        present = np.flatnonzero(counts[1:]) + 1
        arc_positions = np.sort(
            np.bincount(tooth_indices, arrays[-1][:, ARC_POSITION])[present] / counts[present]
        ).tolist()
        tooth_count = min(self.R.randint(teeth[0], teeth[1] + 1), len(arc_positions))
        # The start is sampled beyond both ends and clipped; otherwise the last molars would be undersampled.
        first = self.R.randint(-(tooth_count // 2), len(arc_positions) - tooth_count // 2)
        first = int(np.clip(first, 0, len(arc_positions) - tooth_count))
        stop = first + tooth_count
        low = arc_positions[first] - self.R.uniform(2, 7) if first else -np.inf
        high = arc_positions[stop - 1] + self.R.uniform(2, 7) if stop < len(arc_positions) else np.inf
        max_distance = self.R.uniform(1.5, 7) if augment and self.R.rand() < 0.6 else np.inf
        cropped = []
        for array in arrays:
            is_in_range = (array[:, ARC_POSITION] > low) & (array[:, ARC_POSITION] < high)
            cropped.append(array.compress(is_in_range & (array[:, TOOTH_DISTANCE] < max_distance), 0))
        if augment and tooth_count > 3 and self.R.rand() < 0.3:
            for removed_index in self.R.choice(present[first:stop], self.R.randint(1, 3), replace=False):
                cropped = remove_tooth(cropped, int(removed_index), self.R.uniform(-0.5, 1.5))
        if np.isfinite(max_distance) and self.R.rand() < base_probability:
            base = build_base_rows(cropped[0], max_distance, self.R.uniform(-20, -7))
            cropped = [np.concatenate([array, base[::step]]) for array, step in zip(cropped, (1, 3), strict=True)]
        is_usable = min(map(len, cropped)) >= MIN_POINTS and (cropped[-1][:, TOOTH_INDEX] > 0).any()
        return list(map(torch.from_numpy, cropped)) if is_usable else tables

    def _sample_scaling(self) -> np.ndarray:
        factors = np.exp(self.R.normal(0, 0.045) + self.R.normal(0, [0.04, 0.04, 0.07]))
        return np.diag(factors * [self.R.choice([-1, 1]), 1, 1])

    def _perturb_normals(self, surface: Tensor, queries: Tensor, generator: torch.Generator) -> Tensor:
        """Return smoothed, noisy normals for `queries`, simulating normals estimated by PCA."""
        smoothed = surface[nearest_neighbours(surface[:, :3].contiguous(), queries[:, :3], 4)[1], 3:6].mean(1)
        noise = self.R.uniform(0, 0.15) * torch.randn(smoothed.shape, generator=generator)
        return torch.nn.functional.normalize(queries[:, 3:6].lerp(smoothed, self.R.rand()) + noise, dim=1)

    def _sample_view(self, view_table: Tensor) -> tuple[Tensor, Tensor]:
        table = self._crop_tables([view_table], (4, 10) if self.R.rand() < 0.45 else (12, 24))[0]
        points = table[:, :3] * torch.tensor(self._sample_scaling().diagonal(), dtype=torch.float32)
        label = table[:, TOOTH_INDEX]
        if self.R.rand() < 0.25:
            base = sample_prism_base(points, self.R)
            points, label = torch.cat([points, base]), torch.cat([label, label.new_zeros(len(base))])
        view_type = self.R.choice(["aligned", "tilted", "invalid"], p=[0.35, 0.52, 0.13])
        tilt = {
            "aligned": abs(self.R.normal(0, 8)),
            "tilted": 40 * self.R.rand() ** 0.8,
            "invalid": self.R.uniform(65, 180),
        }
        azimuth = self.R.normal(0, 20) if view_type == "aligned" else self.R.uniform(0, 360)
        axis = self.R.uniform(0, 360)
        rotation = Rotation.from_euler("zxz", [axis, tilt[view_type], azimuth - axis], degrees=True).as_matrix()
        image, visible_indices = render_top_view(points @ torch.from_numpy(rotation.T).float())
        crown = (visible_indices >= 0) & (label[visible_indices] > 0) & bool(view_type != "invalid")
        return image, torch.cat([crown[None], points[visible_indices].permute(2, 0, 1)])


def _transform_table(table: Tensor, matrix: np.ndarray, translation: np.ndarray) -> Tensor:
    """Return the positions, normals and areas (N, 7) of `table` under the affine map `matrix`, `translation`."""
    linear = np.eye(table.shape[1], 7, dtype=np.float32)
    linear[:3, :3], linear[3:6, 3:6] = matrix.T, np.linalg.inv(matrix) * abs(np.linalg.det(matrix)) ** (1 / 3)
    # NumPy's BLAS threads would busy-wait and compete with torch's.
    return torch.addmm(table.new_tensor([*translation, 0, 0, 0, 0]), table, torch.from_numpy(linear))
