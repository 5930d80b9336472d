"""The prediction of a tooth model, and its output files."""

import colorsys
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.readers.teeth.labels import JawLabels
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.views.tooth_measurements import TOOTH_COLUMNS, measure_jaw
from monai_ext.ops.teeth.arch import FDI, TEETH_PER_JAW, convert_to_tooth_indices
from monai_ext.ops.teeth.notation import convert_to_universal, format_palmer
from monai_ext.utils.files import StrPath, atomic_write, write_csv, write_text

__all__ = ["FoundTeeth", "TeethWriter", "write_mesh"]

FORMAT_VERSION = 1
# Indexed by tooth index. Adjacent teeth have distant hues.
_HUES = 7 * np.arange(TEETH_PER_JAW) % TEETH_PER_JAW / TEETH_PER_JAW
TOOTH_COLORS = np.array([(0.93, 0.8, 0.8), *(colorsys.hsv_to_rgb(hue, 0.75, 0.95) for hue in _HUES)])
UNLABELED_COLOR = (0.5, 0.5, 0.5)


@dataclass
class FoundTeeth:
    """The predicted teeth of one jaw.

    Attributes:
        labels: FDI numbers, 0 for the gingiva: one per query from an inferer, one per vertex after `LabelVerticesd`.
        jaw: ``upper`` or ``lower``; None if no tooth was detected.
        confidence: each tooth's confidence from 0 to 1, by FDI number.
        boxes: each tooth's detected center and size (6,) in the arch frame, by FDI number.
        pose: set with `boxes`; the 4x4 transform from the centered scan in mm to the arch frame.
        fit: the crown area in mm² that is consistent with the pose; infinite if the pose network is absent or
            undertrained.
        number_confidence: the probability that each tooth's FDI number is correct, by FDI number.
        ambiguous: those of ``jaw`` and ``side`` that the scan's shape does not determine.
        alternatives: from an inferer, each query's second most probable label.
        margins: set with `alternatives`; the log ratio of the probabilities of each query's label and its alternative.
        contradicts_settings: whether the scan's shape fits another jaw or side better than the given one.
    """

    labels: np.ndarray
    jaw: str | None
    confidence: dict[int, float]
    boxes: dict[int, np.ndarray] | None = None
    pose: np.ndarray | None = None
    fit: float = np.inf
    number_confidence: dict[int, float] = field(default_factory=dict)
    ambiguous: tuple[str, ...] = ()
    alternatives: np.ndarray | None = None
    margins: np.ndarray | None = None
    contradicts_settings: bool = False


class TeethWriter:
    """Write a case's ``pred`` as ``STEM_pred.json`` in the 3DTeethSeg format, and as a colored ``STEM_pred.ply``.

    The measurements of `measure_jaw` are written as ``STEM_teeth.csv`` and ``STEM_arch.csv``.

    Args:
        output_dir: directory for the predictions; created if missing.
        tooth_meshes: also write each tooth as ``STEM_teeth/STEM_FDI_pred.ply``.
        probabilities: also write the case's ``probabilities`` as ``STEM_prob.npy``.
    """

    def __init__(self, output_dir: StrPath, tooth_meshes: bool = False, probabilities: bool = False) -> None:
        self.output_dir, self.tooth_meshes, self.probabilities = Path(str(output_dir)), tooth_meshes, probabilities

    def outputs(self, case: Mapping[str, Any]) -> list[Path]:
        """Return the output paths of `case`, including the directory of its tooth meshes."""
        suffixes = ["pred.json", "pred.ply", "teeth.csv", "arch.csv"]
        suffixes += [*["prob.npy"] * self.probabilities, *["teeth"] * self.tooth_meshes]
        return [self.output_dir / f"{case['name']}_{suffix}" for suffix in suffixes]

    def __call__(self, item: Mapping[str, Any]) -> None:
        mesh, prediction, paths = item["mesh"], item["pred"], self.outputs(item)
        tooth_indices = convert_to_tooth_indices(prediction.labels)
        present = np.unique(tooth_indices[tooth_indices > 0])
        numbers = FDI[int(prediction.jaw == "upper"), present].tolist()
        if self.tooth_meshes:
            paths[-1].mkdir(parents=True, exist_ok=True)
            stem = Path(item["name"]).name
            for number in numbers:
                submesh, vertex_indices = _extract_submesh(mesh, prediction.labels == number)
                write_mesh(paths[-1] / f"{stem}_{number}_pred.ply", submesh, prediction.labels[vertex_indices])
        if self.probabilities:
            with atomic_write(paths[4]) as temporary_path:
                np.save(temporary_path, item["probabilities"])
        write_mesh(paths[1], mesh, prediction.labels)
        labels = JawLabels(prediction.labels, prediction.jaw or "lower")
        measurements = measure_jaw(mesh, labels, item.get("mm_per_unit", 1.0))
        confidences = {"confidence": prediction.confidence, "number_confidence": prediction.number_confidence}
        rows = [
            row | {name: values.get(row["fdi"]) for name, values in confidences.items()} for row in measurements.teeth
        ]
        write_csv(paths[2], list(map(_round_values, rows)), (*TOOTH_COLUMNS, *confidences))
        arch_row = {"jaw": prediction.jaw, "teeth": len(numbers), **measurements.arch}
        write_csv(paths[3], [_round_values(arch_row | {"touches_boundary": measurements.arch_touches_boundary})])
        content = {
            "format_version": FORMAT_VERSION,
            "id_patient": item.get("patient", ""),
            "jaw": prediction.jaw,
            "ambiguous": prediction.ambiguous,
            "contradicts_settings": prediction.contradicts_settings,
            **{
                name: {number: round(values[number], 3) for number in numbers if number in values}
                for name, values in confidences.items()
            },
            "universal": {number: convert_to_universal(number) for number in numbers},
            "palmer": {number: format_palmer(number) for number in numbers},
            "labels": prediction.labels.tolist(),
            "instances": np.searchsorted(np.r_[0, present], tooth_indices).tolist(),
        }
        write_text(paths[0], json.dumps(content, separators=(",", ":")) + "\n")  # last: marks the case complete


def _round_values(row: dict[str, Any]) -> dict[str, Any]:
    """Round lengths in mm to 2 decimals, and coordinates, whose unit may be meters, to 6."""
    return {
        name: round(value, 2 if name.endswith("_mm") else 6) if isinstance(value, float) else value
        for name, value in row.items()
    }


def _extract_submesh(mesh: Mesh, is_selected: np.ndarray) -> tuple[Mesh, np.ndarray]:
    """Return the submesh of faces with at least two selected vertices, and the indices of its vertices in `mesh`."""
    if not len(mesh.faces):
        return Mesh(mesh.vertices[is_selected]), np.flatnonzero(is_selected)
    vertex_indices, faces = np.unique(mesh.welded_faces[is_selected[mesh.faces].sum(1) >= 2], return_inverse=True)
    return Mesh(mesh.vertices[vertex_indices], faces.reshape(-1, 3)), vertex_indices


def write_mesh(path: StrPath, mesh: Mesh, labels: np.ndarray | None = None) -> None:
    """Write `mesh` as binary PLY, preserving vertex order. FDI `labels` are stored as colors and as ``label``.

    The gingiva is 0, and an unlabeled vertex is -1.
    """
    from trimesh import Trimesh  # deferred: slow to import

    attributes = {}
    if labels is not None:
        colors = np.where(labels[:, None] < 0, UNLABELED_COLOR, TOOTH_COLORS[convert_to_tooth_indices(labels)])
        red, green, blue = (255 * colors).round().astype(np.uint8).T
        dtype = np.int8 if (labels < 0).any() else np.uint8
        attributes = {"red": red, "green": green, "blue": blue, "label": labels.astype(dtype)}
    exported = Trimesh(mesh.vertices, mesh.faces, vertex_attributes=attributes, process=False)
    with atomic_write(path) as temporary_path:
        exported.export(temporary_path, "ply")
