"""The in-plane view of a needle, the figures of a needle report, and the output files of a prediction."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from nibabel.affines import apply_affine, voxel_sizes

from monai_ext.data import SegmentationWriter, atomic_write, write_json
from monai_ext.data.readers.file_types import is_dicom
from monai_ext.data.views.needle import get_affine_in_mm
from monai_ext.data.writers.markups import write_needle_markups
from monai_ext.inferers import NeedleInferer
from monai_ext.metrics.needle import tabulate_needles
from monai_ext.ops.needle.grids import compute_enclosing_grid, sample_box
from monai_ext.ops.needle.shape import BeamAxis, Needle, compute_view_frame, get_beam_index
from monai_ext.utils.files import StrPath
from monai_ext.visualize.needle_features import plot_needle_features
from monai_ext.visualize.report import best_median_worst

__all__ = ["NeedleFigures", "NeedleWriter", "plot_needle_plane"]

FORMAT_VERSION = 1
MARGIN_MM = 15.0
GEOMETRY_KEYS = ("entry_mm", "tip_mm", "length_mm", "diameter_mm", "bow_mm", "plane_normal")
PREDICTION_COLOR, LABEL_COLOR = "#ffb000", "#00c8ff"


def plot_needle_plane(
    volume: np.ndarray,
    affine: np.ndarray,
    needle: Needle | None,
    beam_axis: BeamAxis = None,
    truth: Needle | None = None,
    other_needles: Sequence[Needle] = (),
    other_targets: Sequence[Needle] = (),
) -> Figure:
    """Plot the plane through a needle, without and with an overlay. Coordinates are in mm from the needle's entry.

    Args:
        volume: (X, Y, Z) intensities with black level 0.
        affine: the affine from voxels to mm.
        needle: the detected needle. If None, the plane is that of `truth`, or else the center slice.
        beam_axis: voxel axis of the beam, which points down in the plot. If None, the needle is horizontal.
        truth: the annotated needle, which is projected onto the plane.
        other_needles: further detected needles, which are projected onto the plane as dashed lines.
        other_targets: further annotated needles, likewise.
    """
    reference = needle or truth or _get_center_line(volume.shape, affine, beam_axis)
    frame = compute_view_frame(reference, affine, beam_axis)
    step = max(voxel_sizes(affine).min() / 2, reference.length / 1000)
    ends = np.array([end for line in (reference, *other_needles, *other_targets) for end in (line.entry, line.tip)])
    box, shape = compute_enclosing_grid(ends, frame, MARGIN_MM, step)
    box[:3, 3] += ((reference.tip - box[:3, 3]) @ frame[2]) * frame[2]
    plane = sample_box(volume, affine, box, (shape[0], shape[1], 1))[..., 0]
    top, left = frame[:2] @ (box[:3, 3] - reference.entry) - step / 2
    extent = left, left + step * shape[1], top + step * shape[0], top
    figure = Figure(figsize=(9, float(np.clip(0.9 + 4.1 * shape[0] / shape[1], 2.5, 6))), layout="constrained")
    image_axes, overlay_axes = figure.subplots(1, 2, sharey=True)
    for axes in (image_axes, overlay_axes):
        axes.imshow(plane, "gray", vmin=0, vmax=max(np.percentile(plane, 99.9), 1e-6), extent=extent)
        axes.set(xlabel="mm", xlim=extent[:2], ylim=extent[2:])
    groups = (truth, other_targets, LABEL_COLOR, "label"), (needle, other_needles, PREDICTION_COLOR, "prediction")
    for first, others, color, name in groups:
        for line in filter(None, (first, *others)):
            points = line.at(np.linspace(0, line.length, 20)) - reference.entry
            _draw_axis(overlay_axes, points @ frame[:2].T, color, name if line is first else None)
    if truth:
        overlay_axes.legend(loc="lower right", fontsize=8)
    title = f"{needle.length:.1f} mm, confidence {needle.confidence:.2f}" if needle else "No needle detected"
    title += f"; {len(other_needles)} more projected" if other_needles else ""
    overlay_axes.set_title(
        title + ("; the tip end is ambiguous" if needle and not needle.tip_certain else ""), fontsize=10
    )
    return figure


def _get_center_line(shape: tuple[int, ...], affine: np.ndarray, beam_axis: BeamAxis) -> Needle:
    """Return a diagonal of a center slice that contains the beam axis."""
    center = (np.array(shape) - 1) / 2
    half_extent = (
        center
        * (np.arange(3) != (0 if get_beam_index(beam_axis) == 2 else 2))
        * (1 if beam_axis is not None else [1, 0, 0])
    )
    return Needle(apply_affine(affine, center - half_extent), apply_affine(affine, center + half_extent), 0.0)


def _draw_axis(axes: Axes, points: np.ndarray, color: str, name: str | None) -> None:
    axes.plot(points[:, 1], points[:, 0], "-" if name else "--", color=color, linewidth=1.2, label=name)
    axes.plot(points[-1, 1], points[-1, 0], "o", color=color, markerfacecolor="none", markersize=9)


class NeedleWriter:
    """Write the mask, the geometry and the in-plane view of an item from `FitNeedled`.

    The files are ``NAME_pred.nii.gz``, ``NAME_needle.json``, ``NAME_plane.png``, and for 3D Slicer
    ``NAME_needles.mrk.json``. For a sequence, the mask has all frames. The other files describe the last frame, and
    ``NAME_needle.json`` lists all frames under ``frames``.

    Args:
        output_dir: directory for the output files.
        probabilities: also write the needle's probability as ``NAME_prob.nii.gz``.
        beam_axis: see `plot_needle_plane`.
        formats: the additional formats for a DICOM input, as for `SegmentationWriter`; by default DICOM-SEG.
    """

    def __init__(
        self,
        output_dir: StrPath,
        probabilities: bool = False,
        beam_axis: BeamAxis = None,
        formats: str | Sequence[str] | None = None,
    ) -> None:
        self.volumes, self.beam_axis = SegmentationWriter(output_dir, probabilities), beam_axis
        self.dicom_volumes = SegmentationWriter(
            output_dir, probabilities, {"classes": ["background", "needle"]}, formats
        )

    def outputs(self, case: Mapping[str, Any]) -> list[Path]:
        """Return the paths of the output files of `case`."""
        suffixes = [
            "plane.png",
            "needle.json",
            "needles.mrk.json",
            "pred.nii.gz",
            *["prob.nii.gz"] * self.volumes.probabilities,
        ]
        paths = [self.volumes.output_dir / f"{case['name']}_{suffix}" for suffix in suffixes]
        is_dicom_case = isinstance(source := case.get("image"), Path) and (source.is_dir() or is_dicom(source))
        return paths[:3] + self.dicom_volumes.outputs(case) if is_dicom_case else paths

    def __call__(self, item: Mapping[str, Any]) -> None:
        (figure_path, json_path, markups_path, *_), affine = self.outputs(item), get_affine_in_mm(item["image"])
        mask, probabilities = (item[key].squeeze(0) for key in ("pred", "probabilities"))
        write_volumes = self.dicom_volumes if "series_uid" in item["image"].meta else self.volumes
        write_volumes({**item, "pred": mask[None], "probabilities": probabilities})
        volume, needles = item["image"].numpy()[-1], item["all_needles"][-1]
        write_needle_markups(markups_path, needles)
        figure = plot_needle_plane(volume, affine, item["needles"][-1], self.beam_axis, other_needles=needles[1:])
        with atomic_write(figure_path) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=100)
        frames = [
            self._serialize_frame(*detection, affine)
            for detection in zip(item["all_needles"], item["confidences"], item["others"], strict=True)
        ]
        write_json(
            json_path, {"format_version": FORMAT_VERSION, **frames[-1], **({"frames": frames} if frames[1:] else {})}
        )

    def _serialize_frame(
        self, needles: Sequence[Needle], confidence: float, other_count: int, affine: np.ndarray
    ) -> dict[str, Any]:
        entries = [self._serialize_needle(needle, affine) for needle in needles]
        first = entries[0] if entries else dict.fromkeys((*GEOMETRY_KEYS, "tip_certain"))
        summary = {"found": bool(entries), "confidence": round(confidence, 4)}
        return summary | first | {"other_needles": other_count, "needles": entries}

    def _serialize_needle(self, needle: Needle, affine: np.ndarray) -> dict[str, Any]:
        normal = compute_view_frame(needle, affine, self.beam_axis)[2]
        values: tuple = needle.entry, needle.tip, needle.length, needle.diameter, needle.bow, normal
        geometry = {key: (np.round(value, 4) + 0.0).tolist() for key, value in zip(GEOMETRY_KEYS, values, strict=True)}
        return {"confidence": round(needle.confidence, 4), **geometry, "tip_certain": needle.tip_certain}


class NeedleFigures:
    """Plot the best, median and worst needles, the most confident false positive, and the errors by length.

    Args:
        beam_axis: see `plot_needle_plane`.
        network: adds the Deconvnet view of this network's features, and for a `TriplanarCNN` their t-SNE.
        inferer: the `NeedleInferer` that applies `network`, which defines its input.
    """

    def __init__(
        self, beam_axis: BeamAxis = None, network: torch.nn.Module | None = None, inferer: NeedleInferer | None = None
    ) -> None:
        self.beam_axis, self.network, self.inferer = beam_axis, network, inferer

    def __call__(self, table: Mapping[str, np.ndarray], load: Callable[[int], dict] | None) -> dict[str, Figure]:
        figures, has_needle = {}, ~np.isnan(table["length_mm"])
        if load is not None:
            ranked = best_median_worst(table["f1"], each=1)
            captions = {row: f"The {rank} case: F1 {table['f1'][row]:.2f}" for row, rank in ranked.items()}
            if (false_positive_scores := table["confidence"] * table["reported"] * ~has_needle).any():
                captions[int(false_positive_scores.argmax())] = "The most confident false positive"
            annotated = []
            for row, caption in captions.items():
                item = load(row)
                volume, affine = item["image"].numpy()[0], get_affine_in_mm(item["image"])
                needles, targets = item["all_needles"][0], list(item["targets"])
                if needles:  # the label that is drawn solid is the one nearest to the displayed needle
                    targets.sort(key=lambda target: -float(target.depth(needles[0].tip)))
                first_target = targets[0] if targets else None
                figures[caption] = plot_needle_plane(
                    volume, affine, item["needles"][0], self.beam_axis, first_target, needles[1:], targets[1:]
                )
                figures[caption].axes[0].set_title(item["name"], fontsize=10, parse_math=False)
                if targets:
                    annotated.append({key: item[key] for key in ("image", "label", "targets")})
            if self.network is not None and self.inferer is not None:
                figures |= plot_needle_features(annotated, self.network.eval(), self.inferer)
        if has_needle.any():
            figures["Errors against insertion length; crosses are missed needles"] = _plot_errors(
                tabulate_needles(table)
            )
        return figures


def _plot_errors(table: Mapping[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(11, 3), layout="constrained")
    titles = {"tip_to_plane_mm": "Tip to plane, mm", "tip_mm": "Tip, mm", "angle_degrees": "Angle, degrees"}
    lengths, located, missed = table["length_mm"], table["located"] == 1, table["located"] == 0
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        axes.scatter(lengths[located], table[name][located], s=14, alpha=0.7)
        top = axes.get_xaxis_transform()
        axes.plot(lengths[missed], np.ones(missed.sum()), "x", color="tab:red", transform=top, clip_on=not missed.any())
        axes.set(title=title, xlabel="length, mm", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    return figure
