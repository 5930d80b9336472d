"""Write the metastasis predictions of slides and patches."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from monai_ext.bundle import pending_cases
from monai_ext.bundle.identity import identify_cases
from monai_ext.data import InputError, atomic_write, open_slide, read_table, refuse_to_overwrite, write_csv, write_json
from monai_ext.data.datalist.patch_classes import CLASSES
from monai_ext.data.writers.slide_annotations import write_asap_xml
from monai_ext.data.writers.slide_heatmaps import read_heatmap_summary, write_class_heatmaps, write_heatmap
from monai_ext.handlers.prediction_table import PredictionTable
from monai_ext.inferers import SlideFindings
from monai_ext.metrics import pn_stage, slide_class, write_camelyon17
from monai_ext.metrics.metastasis.staging import count_positive_nodes
from monai_ext.utils.distributed import gather_lists, get_process_rank
from monai_ext.utils.files import StrPath, format_csv_cell
from monai_ext.visualize.slide_overview import render_slide_overview

__all__ = ["MetastasisWriter"]

logger = logging.getLogger(__name__)

GEOJSON_FORMAT_VERSION = 1
HEATMAP_SUFFIX = "_heatmap.tif"
TABLE_NAMES = ("slides.csv", "patients.csv", "camelyon17.csv")
IDENTITY_COLUMNS = ("image", "name", "patient")
LESION_COLUMNS = ("lesion", "probability", "x", "y", "diameter_mm", "area_mm2", "class")
QUPATH_CLASS = {"name": "Tumor", "color": [200, 0, 0]}


class MetastasisWriter:
    """Write each slide's heatmap and lesions, the tables of slides and patients, and the patches' predictions.

    A slide's heatmap is written last and stores its results and a digest of the slide file, but neither its path nor
    its patient. A resumed batch skips the slide and still lists it. A patient is staged only when all of their slides
    are complete and none is rejected. `PredictionTable` writes and resumes the patches' ``predictions.csv``.

    Args:
        output_dir: the directory for the predictions; created if missing.
        cases: all inputs, from `read_metastasis_inputs`.
        resume: skip completed cases instead of raising `InputError` for existing outputs.
        probabilities: also write the network's map from before the CRF, as ``STEM_prob.tif``.
        classes: the network's class names. Other classes than normal and tumor are written to ``STEM_classes.tif``.
        viewer_files: also write the lesions as ASAP XML, and ``STEM_overview.jpg``.
    """

    def __init__(
        self,
        output_dir: StrPath,
        cases: Sequence[dict],
        resume: bool = False,
        probabilities: bool = False,
        classes: Sequence[str] = CLASSES,
        viewer_files: bool = False,
    ) -> None:
        self.output_dir, self.resume, self.probabilities = Path(str(output_dir)), resume, probabilities
        self.slides = [case for case in cases if case["is_slide"]]
        patches = [case for case in cases if not case["is_slide"]]
        self.prediction_table = PredictionTable(self.output_dir, patches, classes, resume)
        self._suffixes = ["_lesions.csv", "_lesions.geojson", HEATMAP_SUFFIX]
        self._suffixes += ["_prob.tif"] * probabilities + ["_classes.tif"] * (tuple(classes) != CLASSES)
        self._suffixes += ["_lesions.xml", "_overview.jpg"] * viewer_files
        self._slide_rows: dict[str, dict[str, Any]] = {}

    def pending(self) -> list[dict]:
        """Return the cases that have no complete output."""
        return [*(self._list_pending_slides() if self.slides else ()), *self.prediction_table.pending()]

    def outputs(self, case: Mapping[str, Any]) -> list[Path]:
        """Return the output paths of the slide `case`."""
        return [self.output_dir / (case["name"] + suffix) for suffix in self._suffixes]

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)
        engine.add_event_handler(Events.COMPLETED, self._finish_tables)

    def __call__(self, engine: Any) -> None:
        if (item := engine.state.output) is None:
            return
        if "findings" in item:
            self._write_slide(item)
        else:
            case = engine.dataset.data[engine.state.batch]
            self.prediction_table.add(case["image"], item["pred"].cpu().numpy()[None])

    def _list_pending_slides(self) -> list[dict]:
        if not self.resume:
            paths = (self.output_dir / name for name in TABLE_NAMES)
            refuse_to_overwrite(paths, "choose another output directory, or add --resume")
            return pending_cases(self.slides, self.outputs, resume=False)
        self._slide_rows = dict(self._read_completed_rows())
        pending = pending_cases(self.slides, self.outputs, resume=True)
        # An engine without cases does not run, so repeat one slide if the ranks stopped before merging their rows.
        return pending or ([] if self._is_table_complete() else self.slides[-1:])

    def _read_completed_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name and the ``slides.csv`` row of each slide that has a heatmap."""
        cases = {case["name"]: case for case in self.slides}
        for path in sorted(self.output_dir.rglob(f"[!.]*{HEATMAP_SUFFIX}")):
            name = path.relative_to(self.output_dir).as_posix().removesuffix(HEATMAP_SUFFIX)
            summary = read_heatmap_summary(path)
            if name in cases:
                _check_same_slide(cases[name], summary, path)
            # A format 1 summary has the identity columns itself.
            identity = cases.get(name) or (summary if "image" in summary else self._listed_slides.get(name.strip()))
            if not identity:  # its patient would be staged without it
                raise InputError(f"{path}: its slide is in neither the inputs nor slides.csv; add it to the inputs")
            yield name, _create_row({**identity, "name": name}, summary)

    @cached_property
    def _listed_slides(self) -> dict[str, dict[str, str]]:
        """The identity columns of an existing ``slides.csv``, by slide name."""
        path = self.output_dir / "slides.csv"
        table = read_table(path, dict.fromkeys(IDENTITY_COLUMNS, ()), "name") if path.exists() else {}
        rows = [{column: _unescape_cell(text) for column, text in row.items()} for row in table.values()]
        return {row["name"]: row for row in rows if all(map(row.get, IDENTITY_COLUMNS))}

    def _is_table_complete(self) -> bool:
        table = self.output_dir / TABLE_NAMES[0]
        return table.exists() and len(table.read_bytes().splitlines()) > len(self._slide_rows)

    def _finish_tables(self) -> None:
        self.prediction_table.finish()
        self._slide_rows = dict(gather_lists(list(self._slide_rows.items())))
        if get_process_rank() == 0 and self._slide_rows and (unstaged := self._write_tables()):
            logger.warning("Patients with missing slides are not staged: %s", ", ".join(unstaged))

    def _write_slide(self, item: Mapping[str, Any]) -> None:
        findings: SlideFindings = item["findings"].get("with_crf", item["findings"]["without_crf"])
        paths = dict(zip(self._suffixes, self.outputs(item), strict=True))
        rows, features = _describe_lesions(findings)
        write_csv(paths["_lesions.csv"], rows, LESION_COLUMNS)
        collection = {"type": "FeatureCollection", "format_version": GEOJSON_FORMAT_VERSION, "features": features}
        write_json(paths["_lesions.geojson"], collection)
        if "_lesions.xml" in paths:
            write_asap_xml(paths["_lesions.xml"], features, findings.heatmap.origin)
            with open_slide(item["image"]) as slide, atomic_write(paths["_overview.jpg"]) as temporary_path:
                render_slide_overview(slide, findings).save(temporary_path, "JPEG", quality=90)
        if "_classes.tif" in paths:
            write_class_heatmaps(paths["_classes.tif"], item["heatmap"])
        summary = {"digest": _compute_digest(item), **_summarize_findings(findings)}
        if findings.rejection:
            logger.warning("%s: is not staged: %s", item["image"], findings.rejection)
        self._slide_rows[item["name"]] = _create_row(item, summary)
        if self.probabilities:
            write_heatmap(paths["_prob.tif"], item["heatmap"], summary)
        if get_process_rank() == 0:
            self._write_tables()
        write_heatmap(paths[HEATMAP_SUFFIX], findings.heatmap, summary)

    def _write_tables(self) -> list[str]:
        """Write the tables of slides and patients, and return the patients who have missing slides."""
        rows = dict(sorted(self._slide_rows.items()))
        missing = Counter(case["patient"] for case in self.slides if case["name"] not in rows)
        nodes: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for row in rows.values():
            nodes[row["patient"]].append(row)
        patients, staged = [], {}
        for patient in sorted({*nodes, *missing}):
            files = [Path(row["name"] + Path(row["image"]).suffix) for row in nodes[patient]]
            is_unique = len({file.name for file in files}) == len(files)  # Camelyon17 lists file names only
            names = [file.name if is_unique else file.as_posix() for file in files]
            classes = dict(zip(names, (row["class"] for row in nodes[patient]), strict=True))
            reasons = [f"{row['name']}: {row['reason']}" for row in nodes[patient] if row.get("reason")]
            reasons += ["a slide is missing or unreadable"] * (patient in missing)
            stage = None if reasons else pn_stage(list(classes.values()))
            counts = {"slides": len(classes), "positive_nodes": count_positive_nodes(classes.values())}
            counts["missing_slides"] = missing[patient]
            patients.append({"patient": patient, "stage": stage, **counts, "reason": "; ".join(reasons)})
            if stage:
                staged[patient] = classes
        write_camelyon17(self.output_dir / "camelyon17.csv", staged)
        write_csv(self.output_dir / "patients.csv", patients)
        write_csv(self.output_dir / "slides.csv", list(rows.values()))  # last, as it marks the tables complete
        return sorted(missing)


def _summarize_findings(findings: SlideFindings) -> dict[str, Any]:
    """Return the result columns of ``slides.csv``. A rejected slide has a ``reason`` instead of a diagnosis."""
    heatmap = findings.heatmap
    diagnosis = {
        "class": findings.slide_class,
        "probability": round(findings.probability, 6),
        "lesions": len(findings.lesions),
        "largest_mm": round(findings.largest_mm, 4),
    }
    masks = {"tissue": heatmap.tissue}
    if heatmap.classes:
        predicted = np.stack(list(heatmap.classes.values())).argmax(0)
        masks |= {f"class_{name}": heatmap.tissue & (predicted == index) for index, name in enumerate(heatmap.classes)}
    return {
        **(dict.fromkeys(diagnosis) if findings.rejection else diagnosis),
        **{f"{name}_mm2": round(float(mask.sum() * heatmap.cell_um.prod() / 1e6), 3) for name, mask in masks.items()},
        "mpp": round(float(heatmap.base_mpp.mean()), 5),
        "reason": findings.rejection,
    }


def _compute_digest(case: Mapping[str, Any]) -> str:
    return identify_cases([dict(case)])[0]["digest"]


def _check_same_slide(case: dict, summary: Mapping[str, Any], heatmap_path: Path) -> None:
    """Raise `InputError` if the heatmap with `summary` belongs to another slide than that of `case`."""
    if not case["image"].exists():
        return
    if "digest" in summary:
        is_same = summary["digest"] == _compute_digest(case)
    else:  # format 1 stores the path, which cannot be compared after the slide has moved
        is_same = not Path(summary["image"]).exists() or case["image"].samefile(summary["image"])
    if not is_same:
        raise InputError(
            f"{case['image']}: {heatmap_path} belongs to a different slide with the same name; "
            "choose another output directory"
        )


def _create_row(identity: Mapping[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    """Combine the identity columns of a slide and the results in its heatmap's `summary` into a ``slides.csv`` row."""
    results = {key: value for key, value in summary.items() if key not in ("digest", *IDENTITY_COLUMNS)}
    return {column: str(identity[column]) for column in IDENTITY_COLUMNS} | results


def _unescape_cell(text: str) -> str:
    """Remove the apostrophe that `format_csv_cell` adds to text that resembles a formula."""
    return text[1:] if text.startswith("'") and format_csv_cell(text[1:]) == text else text


def _describe_lesions(findings: SlideFindings) -> tuple[list[dict], list[dict]]:
    """Return the lesions of `findings` as table rows and as QuPath's GeoJSON features."""
    rows, features = [], []
    for number, lesion in enumerate(findings.lesions, 1):
        sizes = {"diameter_mm": round(lesion.diameter_mm, 4), "area_mm2": round(lesion.area_mm2, 6)}
        measurements, size_class = {"probability": round(lesion.score, 6), **sizes}, slide_class(lesion.diameter_mm)
        y, x = map(int, lesion.point)
        rows.append({"lesion": number, "x": x, "y": y, **measurements, "class": size_class})
        properties = {
            "objectType": "annotation",
            "name": f"Lesion {number} ({size_class})",
            "classification": QUPATH_CLASS,
            "measurements": measurements,
        }
        geometry = lesion.outline(findings.heatmap).__geo_interface__
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return rows, features
