"""Describe the size, spacing and classes of a case of any modality."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibabel.affines import voxel_sizes

from monai_ext.data import ImzML, open_slide, open_spectra, read_mesh, split_extension
from monai_ext.data.class_table import ClassTable
from monai_ext.data.datalist.spectra import detect_file_type
from monai_ext.data.planning.classes import map_case_values
from monai_ext.data.readers.masks import list_label_files
from monai_ext.data.readers.scans import read_case_scan
from monai_ext.data.readers.teeth.lookup import MESH_EXTENSIONS
from monai_ext.ops.teeth.arch import FDI


@dataclass(frozen=True)
class CaseSummary:
    """What `inspect_data` reports about one case. An entry that is unknown or does not apply is empty.

    Attributes:
        images: the image, or its channel files.
        labels: the label files.
        patient: the patient ID.
        split: ``train``, ``val`` or ``test``.
        classes: the names of the classes in the label.
        size: the size as text, such as ``512 x 512 x 90`` or ``8200 vertices``.
        spacing: the pixel or voxel size along each axis, in `unit`.
        unit: ``mm`` or ``µm``.
    """

    images: list[Path]
    labels: list[Path]
    patient: str
    split: str
    classes: list[str]
    size: str = ""
    spacing: tuple[float, ...] = ()
    unit: str = ""


def summarize_labels(case: Mapping[str, Any], split: str, plan: Mapping[str, Any]) -> CaseSummary:
    """Return the summary of `case` without its geometry. `plan` is the training plan, or empty."""
    label = case.get("label_file", case.get("label"))
    return CaseSummary(
        case.get("channel_paths", [case["image"]]),
        [] if label is None or isinstance(label, str) else list(list_label_files(label)),
        case.get("patient", ""),
        split,
        _list_classes(case, plan),
    )


def _list_classes(case: Mapping[str, Any], plan: Mapping[str, Any]) -> list[str]:
    statistics = case.get("facts") or {}
    if isinstance(case.get("label"), str):
        return case["label"].split(" + ") if "label_file" in case else [case["label"]]
    if "counts" in statistics and plan:
        indices = set(map_case_values(case, ClassTable.from_plan(plan)).values())
        return [name for index, name in enumerate(plan["classes"]) if index and index in indices]
    if "slots" in statistics:
        return list(map(str, sorted(FDI[int(statistics["upper"]), statistics["slots"]])))
    return []


def measure_geometry(case: dict) -> dict[str, Any]:
    """Open the image of `case`, and return the ``size``, ``spacing`` and ``unit`` of its `CaseSummary`."""
    image, statistics = case["image"], case.get("facts") or {}
    if "shapes" in statistics:  # a volume that has been read already
        return _describe_grid(statistics["size"], statistics["spacing"], "mm")
    if case.get("is_slide"):
        with open_slide(image) as slide:
            mpp = slide.mpp or (case.get("mpp") and (case["mpp"], case["mpp"]))
            return _describe_grid(slide.shape[::-1], mpp and mpp[::-1], "µm")
    if split_extension(image)[1] in MESH_EXTENSIONS:
        return {"size": f"{len(read_mesh(image).vertices)} vertices"}
    if image.is_file() and detect_file_type(image) in ("imzml", "spectrum"):
        source = open_spectra(image)
        size = f"{len(case.get('pixels', source))} spectra" if isinstance(source, ImzML) else "1 spectrum"
        size += ", m/z {:.6g} to {:.6g}".format(*statistics["range"]) if "range" in statistics else ""
        return _describe_grid((), source.pixel_size if isinstance(source, ImzML) else None, "µm") | {"size": size}
    scan = read_case_scan(case)
    if scan.affine is None:
        return _describe_grid(scan.values.shape[:0:-1], None, "")
    mm_per_unit = scan.grid.get("mm_per_unit")
    return _describe_grid(scan.values.shape[1:], voxel_sizes(scan.affine) * mm_per_unit if mm_per_unit else None, "mm")


def _describe_grid(size: Iterable[int], spacing: Iterable[float] | None, unit: str) -> dict[str, Any]:
    entries: dict[str, Any] = {"size": " x ".join(map(str, size))}
    return entries if spacing is None else entries | {"spacing": tuple(map(float, spacing)), "unit": unit}
