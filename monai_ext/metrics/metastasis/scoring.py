"""The scores of metastasis detection on slides and patches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from monai_ext.data import SlideHeatmap, SlideTruth
from monai_ext.data.datalist.patch_classes import CLASSES
from monai_ext.data.datasets.slide_labels import ANNOTATION_CELL_UM
from monai_ext.metrics.metastasis.binary import binary_auc, binary_scores
from monai_ext.metrics.metastasis.froc import FROCTargets, froc_score
from monai_ext.metrics.metastasis.lesions import Lesion, measure_max_diameter_mm
from monai_ext.metrics.metastasis.multiclass import (
    compute_class_scores,
    compute_multiclass_scores,
    select_patch_predictions,
)
from monai_ext.metrics.metastasis.staging import SLIDE_CLASSES, pn_stage, slide_class, stage_kappa
from monai_ext.metrics.scoring import Scoring, Table, compute_defined_mean, safe_divide

__all__ = ["MetastasisScoring"]

VARIANTS = ("without_crf", "with_crf")
DESCRIPTIONS = {
    "froc": "Mean lesion sensitivity at 1/4 to 8 false positives per slide, by Camelyon16's rules.",
    "slide_auc": "Area under the ROC curve for slides with tumor versus slides without.",
    "kappa": "Quadratic kappa of the patients' pN stages.",
    "slide_accuracy": "Fraction of slides with the correct class: negative, itc, micro or macro.",
    "dice": "Overlap of the predicted tumor cells with the annotations, pooled over the slides.",
    "auc": "Area under the ROC curve for patches.",
    "f1": "F1 of the tumor class for patches, at a probability threshold of 0.5.",
    "accuracy": "Fraction of patches with the correct class.",
    "sensitivity": "Fraction of tumor patches that are predicted as tumor.",
    "specificity": "Fraction of normal patches that are predicted as normal.",
    "rejected_slides": "Fraction of slides that get no class, and whose patients are therefore not in kappa.",
}
MULTICLASS_DESCRIPTIONS = {
    "auc": "Area under the ROC curve of each class against the others for patches, averaged over the classes.",
    "f1": "F1 for patches, averaged over the classes.",
    "balanced_accuracy": "Fraction of a class's patches that are predicted correctly, averaged over the classes.",
    "cell_accuracy": "Fraction of the annotated tissue cells of the slides that get the correct class.",
}


class MetastasisScoring(Scoring):
    """Score patches by their probabilities in ``pred``, and slides by their ``findings`` and ``truth``.

    A slide has findings without and with the CRF, and both are scored. A slide labeled only by its class counts
    towards AUC and kappa, and a normal one towards the false positives too.

    Args:
        use_crf: compute the headline scores from the findings with the CRF.
        classes: the network's class names.
    """

    def __init__(self, use_crf: bool = False, classes: Sequence[str] = CLASSES) -> None:
        self.variant, self.classes, self.is_binary = VARIANTS[use_crf], list(classes), tuple(classes) == CLASSES
        self.descriptions = DESCRIPTIONS | ({} if self.is_binary else MULTICLASS_DESCRIPTIONS)
        self.descriptions |= {
            f"{name}_{variant}": ("The network alone" if variant == VARIANTS[0] else "After the dense CRF")
            + (", as this run predicts." if variant == self.variant else ".")
            for name in DESCRIPTIONS
            for variant in VARIANTS
        }

    def case(self, item: Mapping[str, Any]) -> dict[str, Any]:
        if "findings" not in item:
            label = self.classes.index(item["label"]) if isinstance(item["label"], str) else item["label"]
            probabilities = list(zip(self.classes, item["pred"].tolist(), strict=True))[self.is_binary :]
            return {"label": label} | {f"probability_{name}": value for name, value in probabilities}
        annotation = item["truth"]
        targets = annotation and FROCTargets(annotation.mask, ANNOTATION_CELL_UM)
        row = {
            "true_class": slide_class(measure_max_diameter_mm(annotation.mask, [ANNOTATION_CELL_UM] * 2))
            if annotation
            else item["label"]
        }
        heatmap = item["findings"][VARIANTS[0]].heatmap
        row["reason"] = heatmap.rejection or ""
        if annotation and heatmap.classes:
            expected = np.where(heatmap.tissue, heatmap.sample(annotation.labels, annotation.step), -1)
            predicted = np.stack(list(heatmap.classes.values())).argmax(0)
            row |= {"cells_correct": int((predicted == expected).sum()), "cells_labeled": int((expected >= 0).sum())}
        score_columns: dict[str, str] = {}
        for variant in VARIANTS:
            findings = item["findings"][variant]
            row |= {f"class_{variant}": findings.slide_class or "", f"probability_{variant}": findings.probability}
            if annotation:
                counts = count_overlap(findings.heatmap, findings.threshold, annotation)
                row |= {f"cells_shared_{variant}": counts[0], f"cells_marked_{variant}": counts[1]}
                row["cells_true"] = counts[2]
                # Serialized as text, because a row holds scalars and FROC pools the detections of all rows.
                matches = match_lesions(targets, annotation, findings.candidates)
                hits, false_positives = (" ".join(f"{score:.6g}" for score in scores) for scores in matches)
                score_columns |= {f"lesion_scores_{variant}": hits, f"false_scores_{variant}": false_positives}
        return row | score_columns

    def summary(self, table: Table) -> dict[str, float]:
        scores: dict[str, float] = {}
        if "true_class" in table:
            by_variant = {variant: _compute_slide_scores(select_slides(table), variant) for variant in VARIANTS}
            scores |= by_variant[self.variant]
            compared = ("froc", "slide_auc", "kappa", "dice")
            scores |= {f"{name}_{variant}": by_variant[variant][name] for name in compared for variant in VARIANTS}
            if "reason" in table:
                scores["rejected_slides"] = float((select_slides(table)["reason"] != "").mean())
        if "cells_labeled" in table:
            scores = {"cell_accuracy": safe_divide(table["cells_correct"], table["cells_labeled"]), **scores}
        if "label" in table and not self.is_binary:
            scores |= compute_multiclass_scores(*select_patch_predictions(table, self.classes))
        elif "label" in table:
            is_patch = ~np.isnan(table["label"])
            scores |= binary_scores(table["label"][is_patch], table["probability_tumor"][is_patch])
        return scores

    def tables(self, table: Table) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        tables: dict[str, list[dict[str, Any]]] = {}
        if "true_class" in table:
            stages = dict.fromkeys(compute_patient_stages(select_slides(table), self.variant))
            tables["Patients"] = [dict(zip(("patient", "true_stage", "stage"), row, strict=True)) for row in stages]
        if "label" in table and not self.is_binary:
            rows = compute_class_scores(*select_patch_predictions(table, self.classes))
            tables["Classes"] = [{"class": name, **row} for name, row in zip(self.classes, rows, strict=True)]
        return tables


def match_lesions(
    targets: FROCTargets, annotation: SlideTruth, lesions: Sequence[Lesion]
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `FROCTargets.match` to the peak point of each of the `lesions`."""
    cells = np.reshape([lesion.point for lesion in lesions], (-1, 2)) / annotation.step
    return targets.match(cells, [lesion.score for lesion in lesions])


def count_overlap(heatmap: SlideHeatmap, threshold: float, annotation: SlideTruth) -> tuple[int, int, int]:
    """Return the tumor cell counts of the intersection, of the thresholded `heatmap` and of the annotation."""
    predicted, annotated = heatmap.tumor > threshold, heatmap.sample(annotation.mask, annotation.step)
    return int((predicted & annotated).sum()), int(predicted.sum()), int(annotated.sum())


def select_slides(table: Table) -> Table:
    """Return the rows of `table` that are slides."""
    return {column: values[table["true_class"] != ""] for column, values in table.items()}


def collect_detections(slides: Table, variant: str) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the arguments of `froc_score`, from the `slides` that have ground-truth masks."""
    rows = np.flatnonzero(~np.isnan(slides.get("cells_true", np.zeros(0))))
    hits, false_positives = (
        np.concatenate([[], *(_parse_scores(str(slides[f"{prefix}_scores_{variant}"][row])) for row in rows)])
        for prefix in ("lesion", "false")
    )
    return hits, false_positives, len(rows)


def compute_patient_stages(slides: Table, variant: str) -> list[tuple[str, str, str]]:
    """Return (patient, true stage, predicted stage) for each patient whose slides all have both size classes."""
    # Bootstrapping and repeated cross-validation duplicate patients; each copy is staged separately.
    copy_counts: dict[str, int] = defaultdict(int)
    nodes: dict[tuple[str, int], list[tuple[str, str]]] = defaultdict(list)
    columns = (slides[column].tolist() for column in ("name", "patient", "true_class", f"class_{variant}"))
    for name, patient, true_class, predicted_class in zip(*columns, strict=True):
        copy_counts[name] += 1
        nodes[patient, copy_counts[name]].append((true_class, predicted_class))
    stages = []
    for (patient, _), pairs in nodes.items():
        true_classes, predicted_classes = zip(*pairs, strict=True)
        if {*true_classes, *predicted_classes} <= set(SLIDE_CLASSES):
            stages.append((patient, pn_stage(true_classes), pn_stage(predicted_classes)))
    return stages


def _compute_slide_scores(slides: Table, variant: str) -> dict[str, float]:
    true_classes, stages = slides["true_class"], compute_patient_stages(slides, variant)
    columns = f"cells_shared_{variant}", f"cells_marked_{variant}", "cells_true"
    intersection_count, predicted_count, annotated_count = (np.nansum(slides.get(column, 0.0)) for column in columns)
    return {
        "froc": froc_score(*collect_detections(slides, variant)),
        "slide_auc": binary_auc(true_classes != "negative", slides[f"probability_{variant}"]),
        "kappa": stage_kappa([row[1] for row in stages], [row[2] for row in stages]),
        "slide_accuracy": compute_defined_mean((true_classes == slides[f"class_{variant}"])[true_classes != "tumor"]),
        "dice": float(2 * intersection_count / (predicted_count + annotated_count)) if annotated_count else np.nan,
    }


@lru_cache(maxsize=4096)
def _parse_scores(text: str) -> np.ndarray:
    return np.array(text.split(), float)
