"""Convert predictions at the queries to one FDI number per vertex."""

import logging
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from scipy.sparse import coo_array

from monai_ext.data.readers.teeth.labels import check_jaw
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.views.teeth import center_vertices, sample_jaw
from monai_ext.data.writers.teeth import FoundTeeth
from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.sampling import Cloud
from monai_ext.ops.points.triangles import (
    compute_face_cloud,
    fill_from_nearest,
    find_first_occurrences,
    find_label_components,
    vote_vertex_labels,
)
from monai_ext.ops.teeth.arch import FDI, JAWS, TEETH_PER_JAW, convert_to_tooth_indices
from monai_ext.ops.teeth.creases import snap_to_creases
from monai_ext.ops.teeth.occlusion import find_covered_teeth
from monai_ext.ops.teeth.quadrants import QuadrantConfidence
from monai_ext.utils.errors import InputError

__all__ = ["LabelVerticesd"]

logger = logging.getLogger(__name__)
MIN_COMPONENT_FRACTION = 0.3  # of the area of the tooth's largest connected component
CLASS_COUNT = TEETH_PER_JAW + 1
MIN_FIT = 25.0  # mm² per tooth; valid scans have about 70
MIN_ANTERIOR_FIT = 12.0  # the same for a scan of only incisors and canines; lower incisors may have 24
MIN_FIT_FRACTION = 0.05  # of the scan's area; one jaw has 0.1 to 0.35, and two whole jaws in occlusion under 0.02
MAX_COMPARED_AREA = 5000.0  # mm²; more is a palate or a model base, which adds no fit
MIN_CONFIDENT_MEAN = 0.8  # of the teeth's confidence; it is lower if crowns of two jaws merge
MAX_OCCLUDED_FIT_FRACTION = 0.12  # a segment of two jaws in occlusion has up to 0.08
MIN_COVERED_FRACTION = 0.25  # of the teeth, in a scan of both jaws
MIN_TOOTH_FRACTION = 0.1  # of the median tooth area


class LabelVerticesd(Transform):
    """Replace ``pred`` with a `FoundTeeth` that has one label per vertex of ``mesh``, by majority vote of its faces.

    ``pred`` is the `FoundTeeth` from `MaskMCNetInferer`, or the probabilities from `FoveatedInferer`.

    Args:
        jaw: ``upper`` or ``lower``, to override the predicted jaw.
        clean: relabel a tooth's small connected components and holes from their surroundings. The thesis does not.
        probabilities: store float16 ``probabilities`` (V, 17): the gingiva, then the 16 tooth indices.
        refuse: raise `InputError` unless the scan is one jaw. Leave it off for scoring, to keep difficult cases.
        crease_weight: if positive, label boundaries move to nearby creases of the mesh. It is the cost of 1 mm of
            boundary outside a crease, relative to the log probability of 1 mm² of surface.
    """

    def __init__(
        self,
        jaw: str | None = None,
        clean: bool = True,
        probabilities: bool = False,
        refuse: bool = False,
        crease_weight: float = 0.0,
    ) -> None:
        self.jaw, self.clean, self.probabilities, self.refuse = check_jaw(jaw), clean, probabilities, refuse
        if not (isinstance(crease_weight, int | float) and 0 <= crease_weight < np.inf):
            raise InputError(f"crease_weight must be a number of at least 0, got {crease_weight!r}")
        self.crease_weight = crease_weight

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item, mesh, prediction = dict(data), data["mesh"], data["pred"]
        if isinstance(prediction, torch.Tensor):
            if self.probabilities:
                query_probabilities = prediction[:CLASS_COUNT].T.cpu().numpy()
                item["probabilities"] = _average_at_vertices(mesh, query_probabilities).astype(np.float16)
            prediction = self._decode_probabilities(prediction)
        labels = prediction.labels
        if len(mesh.faces):
            if self.crease_weight and prediction.margins is not None:
                vertices = center_vertices(mesh, data.get("mm_per_unit", 1.0)).numpy()
                candidates = np.stack([labels, prediction.alternatives], 1)
                labels = snap_to_creases(
                    vertices, mesh.welded_faces, candidates, prediction.margins, self.crease_weight
                )
            labels = vote_vertex_labels(mesh.vertices, mesh.welded_faces, labels)
        if not labels.any():
            if self.refuse and np.isfinite(prediction.fit):  # an undertrained run may miss the teeth of any scan
                raise InputError("no tooth detected; expected a scan of one jaw with teeth, in mm")
            logger.warning("%s: no tooth detected; expected a scan of one jaw in mm.", data.get("path", "scan"))
            prediction = replace(prediction, jaw=self.jaw)
        elif self.clean:
            labels = _remove_small_components(mesh, labels, remove_small_teeth=prediction.boxes is None)
        if self.refuse and np.isfinite(prediction.fit):
            _check_single_jaw(data, labels, prediction)
        if self.refuse and prediction.contradicts_settings:
            message = (
                "%s: the shape fits another jaw or side better than the given one; check the jaw and side settings."
            )
            logger.warning(message, data.get("path", "scan"))
        elif self.refuse and prediction.ambiguous:
            logger.warning(
                "%s: the shape does not determine the %s; if known, set %s.",
                data.get("path", "scan"),
                " or the ".join(prediction.ambiguous),
                " and ".join(prediction.ambiguous),
            )
        return item | {"pred": replace(prediction, labels=labels, alternatives=None, margins=None)}

    def _decode_probabilities(self, probabilities: torch.Tensor) -> FoundTeeth:
        upper_probability, fit, *quadrant_probabilities = probabilities[CLASS_COUNT:, 0].tolist()
        upper = JAWS.index(self.jaw) if self.jaw else int(upper_probability > 0.5)
        ranked, tooth_indices = (values.cpu().numpy() for values in probabilities[:CLASS_COUNT].topk(2, 0))
        labels, alternatives = FDI[upper, tooth_indices]
        confidence = dict.fromkeys(np.unique(alternatives[alternatives > 0]).tolist(), 0.0)
        confidence |= {int(number): float(ranked[0, labels == number].mean()) for number in np.unique(labels) if number}
        quadrant = QuadrantConfidence(*quadrant_probabilities)
        return FoundTeeth(
            labels,
            JAWS[upper],
            confidence,
            fit=fit,
            number_confidence={number: quadrant.both * value for number, value in confidence.items()},
            ambiguous=quadrant.ambiguous,
            alternatives=alternatives,
            margins=-np.diff(np.log(ranked.clip(1e-6)), axis=0)[0],
            contradicts_settings=quadrant.contradicts_settings,
        )


def _check_single_jaw(data: Mapping[Hashable, Any], labels: np.ndarray, prediction: FoundTeeth) -> None:
    """Raise `InputError` unless the teeth in the vertex `labels` fit one arch and account for the scan."""
    advice = "split a file that contains both jaws, or set scale if its unit is not mm"
    numbers, fit = np.unique(labels[labels > 0]), prediction.fit
    is_anterior = (numbers % 10 <= 3).all()
    if fit < (min_fit := len(numbers) * (MIN_ANTERIOR_FIT if is_anterior else MIN_FIT)):
        raise InputError(
            f"single-jaw fit score is {fit:.0f} mm², expected at least {min_fit:.0f} for {len(numbers)} teeth; {advice}"
        )
    mesh, scale = data["mesh"], data.get("mm_per_unit", 1.0)
    surface = Cloud.from_rows(data["image"].T.cpu()) if "image" in data else sample_jaw(mesh, 1.0, scale)[0]
    surface = surface[surface.area > 0]
    area = float(surface.area.sum())
    mean_confidence = np.mean([prediction.confidence.get(number, 0.0) for number in numbers.tolist()])
    if fit < (min_fit := MIN_FIT_FRACTION * min(area, MAX_COMPARED_AREA)) and mean_confidence < MIN_CONFIDENT_MEAN:
        raise InputError(
            f"single-jaw fit score is {fit:.0f} mm², expected at least {min_fit:.0f} for a surface of {area:,.0f} mm²; "
            f"{advice}"
        )
    if fit < MAX_OCCLUDED_FIT_FRACTION * area:
        nearest = nearest_neighbours(center_vertices(mesh, scale), surface.pos, 1)[1][:, 0]
        is_covered = find_covered_teeth(surface, torch.from_numpy(convert_to_tooth_indices(labels))[nearest])
        if is_covered.float().mean() >= MIN_COVERED_FRACTION:
            raise InputError(
                f"{int(is_covered.sum())} of {len(is_covered)} detected teeth have an opposing surface above their "
                "crowns; split a file that contains both jaws"
            )


def _average_at_vertices(mesh: Mesh, values: np.ndarray) -> np.ndarray:
    if not len(mesh.faces):
        return values
    corners = (mesh.welded_faces.ravel(), np.arange(len(values)).repeat(3))
    incidence = coo_array((np.ones(3 * len(values), np.float32), corners), (len(mesh.vertices), len(values)))
    sums = incidence.tocsr() @ values
    totals = sums.sum(1, keepdims=True)
    return fill_from_nearest(mesh.vertices, sums / totals.clip(1e-9), totals[:, 0] > 0)


def _remove_small_components(mesh: Mesh, labels: np.ndarray, remove_small_teeth: bool) -> np.ndarray:
    """Relabel small connected components and holes, and if `remove_small_teeth`, teeth far below the median area."""
    if len(mesh.faces):
        edges = np.stack([mesh.welded_faces.ravel(), np.roll(mesh.welded_faces, 1, 1).ravel()])
        area = compute_face_cloud(torch.from_numpy(mesh.vertices[mesh.faces])).area.numpy().repeat(3)
    else:
        distinct = np.unique(find_first_occurrences(mesh.vertices))
        points = torch.from_numpy(mesh.vertices[distinct])
        edges = distinct[np.stack([np.arange(len(points)).repeat(9), nearest_neighbours(points, points, 9)[1].ravel()])]
        area = np.ones(edges.shape[1])
    components, vertex_areas = find_label_components(edges, labels), np.bincount(edges[0], area, len(labels))
    sizes, component_labels = np.bincount(components, vertex_areas), np.zeros(components.max() + 1, np.int64)
    component_labels[components] = labels
    largest = np.zeros(labels.max() + 1)
    np.maximum.at(largest, component_labels, sizes)
    min_tooth_size = MIN_TOOTH_FRACTION * np.median(largest[1:][largest[1:] > 0])
    min_sizes = np.maximum(MIN_COMPONENT_FRACTION * largest[component_labels], remove_small_teeth * min_tooth_size)
    is_small = (component_labels > 0) & (sizes < min_sizes)
    # A hole is a small gingiva component that is adjacent to exactly one tooth.
    borders = edges[:, labels[edges[0]] != labels[edges[1]]]
    adjacency = np.unique(np.stack([components[borders].ravel(), labels[borders[::-1]].ravel()]), axis=1)
    is_hole = (
        (component_labels == 0) & (np.bincount(adjacency[0], minlength=len(sizes)) == 1) & (sizes < min_tooth_size)
    )
    return fill_from_nearest(mesh.vertices, labels, ~(is_small | is_hole)[components] & (vertex_areas > 0))
