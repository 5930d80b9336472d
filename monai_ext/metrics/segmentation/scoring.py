"""The scores of a lesion or organ segmentation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from monai_ext.data import SliceView
from monai_ext.metrics.scoring import Scoring, Table, compute_defined_mean, safe_divide
from monai_ext.metrics.segmentation.overlap import lesion_counts, overlap_scores, surface_scores

__all__ = ["LesionScoring", "SegmentationScoring", "VolumeScoring"]

FALSE_POSITIVE_PENALTY = 0.1  # in Dice, at a false positive rate of 1 on the empty cases
_COMPONENT_COUNTS = ("lesions", "found", "false_lesions")
_COUNT_COLUMNS = (*_COMPONENT_COUNTS, "lesion_pixels", "predicted_pixels", "lesion_slices")
Regions = Sequence[Mapping[str, Any]]
_NON_SCORE_COLUMNS = ("name", "patient", "lab", "repeat", "fold", *_COUNT_COLUMNS)


class SegmentationScoring(Scoring):
    """Score an item's class indices against its ``label``.

    Overlap and surface scores are means over the cases that have a lesion, and within a case over the classes present
    in either mask. Cases without a lesion contribute to ``false_alarm_rate`` instead. Voxels whose label
    is -1 are ignored.

    Args:
        classes: the class names, background first.
        key: the item's key of the prediction. An item without it is scored by its ``pred``.
        tolerance: the surface Dice tolerance, in mm for volumes and in pixels for 2D images.
        quick: compute only the scores that `rank` requires.
        variants: maps a score name to the key of an additional prediction, whose Dice is computed if the item has it.
        regions: unions of classes to score instead of the classes, each with a ``name`` and the indices ``classes``.
    """

    def __init__(
        self,
        classes: Sequence[str],
        key: str = "pred",
        tolerance: float = 2.0,
        quick: bool = False,
        variants: Mapping[str, str] | None = None,
        regions: Regions | None = None,
    ) -> None:
        self.classes, self.key, self.tolerance, self.quick = classes, key, tolerance, quick
        self.variants = variants or {}
        self.regions = {region["name"]: list(region["classes"]) for region in regions or ()} or {
            name: [index] for index, name in enumerate(classes[1:], 1)
        }
        self.descriptions: dict[str, str] = {
            "dice": "Mean over the cases with a lesion. A missed lesion counts as 0.",
            "false_alarm_rate": "Fraction of the cases without a lesion in which any pixel is predicted.",
            "iou": "Intersection over union, averaged like Dice.",
            "hd95": "95th-percentile Hausdorff distance, in mm for volumes and pixels for 2D images. "
            "A missed lesion counts as the image's diagonal.",
            "surface_dice": f"Fraction of both contours within {tolerance:g} mm (2D images: pixels) of the other.",
            "lesion_sensitivity": "Fraction of the connected lesions that are at least 10% covered.",
            "false_lesions_per_case": "Predicted connected components that overlap no lesion.",
        }

    def case(self, item: Mapping[str, Any]) -> dict[str, float]:
        pred, label = self._get_masks(item)
        has_lesion, voxel_mm = bool(label.any()), SliceView.of(item["label"]).voxel_mm
        scores, counts = [], []
        for pair in self._split_regions(pred, label):
            scores.append(overlap_scores(*pair))
            if not self.quick:
                scores[-1] |= surface_scores(*pair, voxel_mm, self.tolerance, label.shape)
                counts.append(lesion_counts(*pair) | {"predicted_pixels": int(np.count_nonzero(pair[0]))})
        if not has_lesion:
            scores = [dict.fromkeys(score, np.nan) for score in scores]
        row = {name: compute_defined_mean([score[name] for score in scores]) for name in scores[0]}
        row["false_alarm_rate"] = np.nan if has_lesion or item["label"].max() < 0 else float(pred.any())
        if self.quick:
            return row
        if len(scores) > 1:
            for name, score, count in zip(self.regions, scores, counts, strict=True):
                class_scores = self._select_class_scores(score | count)
                row |= {f"{measure}_of_{name}": value for measure, value in class_scores.items()}
        for name, key in self.variants.items():
            if key in item:
                row[name] = (
                    self._compute_mean_dice(*_get_labeled_indices(item[key], item["label"])) if has_lesion else np.nan
                )
        row |= {name: sum(count[name] for count in counts) for name in _COMPONENT_COUNTS}
        return row | {"lesion_pixels": int(np.count_nonzero(label)), "predicted_pixels": int(np.count_nonzero(pred))}

    def summary(self, table: Table) -> dict[str, float]:
        score_names = [name for name in table if name not in _NON_SCORE_COLUMNS]
        means = [name for name in score_names if name.startswith("dice") or "_of_" not in name]
        scores = {name: compute_defined_mean(table[name]) for name in ("dice", "false_alarm_rate", *means)}
        return scores | (_compute_detection_scores(table) if "lesions" in table else {})

    def rank(self, summary: Mapping[str, float]) -> float:
        return float(np.nansum([summary["dice"], -FALSE_POSITIVE_PENALTY * summary["false_alarm_rate"]]))

    def list_notes(self, table: Table) -> list[str]:
        names = []
        for name in self.regions if "predicted_pixels" in table else ():
            suffix = f"_of_{name}" if len(self.regions) > 1 else ""
            if f"predicted_pixels{suffix}" not in table:  # the rows of a fold that an older version scored
                continue
            if not np.nansum(table[f"predicted_pixels{suffix}"]) and not np.isnan(table[f"dice{suffix}"]).all():
                names.append(name)
        if not names:
            return []
        subject = f"class '{names[0]}' is" if len(names) == 1 else f"classes {', '.join(map(repr, names))} are"
        return [f"The {subject} never predicted. Train for longer, or on more labeled cases."]

    def _select_class_scores(self, measures: dict[str, float]) -> dict[str, float]:
        return {key: measures[key] for key in ("dice", "predicted_pixels")}

    def _get_masks(self, item: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        return _get_labeled_indices(item.get(self.key, item["pred"]), item["label"])

    def _split_regions(self, pred: np.ndarray, label: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each region's two masks, cropped to their bounding box, so that many classes take little time."""
        boxes = [ndimage.find_objects(indices, len(self.classes) - 1) for indices in (pred, label)]
        for members in self.regions.values():
            parts = [box for class_boxes in boxes for index in members if (box := class_boxes[index - 1])]
            box = tuple(
                slice(min(bounds.start for bounds in axis), max(bounds.stop for bounds in axis))
                for axis in zip(*parts or [(slice(0, 1),) * label.ndim], strict=True)
            )
            yield _select_classes(pred[box], members), _select_classes(label[box], members)

    def _compute_mean_dice(self, pred: np.ndarray, label: np.ndarray) -> float:
        return compute_defined_mean([overlap_scores(*pair)["dice"] for pair in self._split_regions(pred, label)])


class LesionScoring(SegmentationScoring):
    """`SegmentationScoring` for a 2D network, which also scores the slices of a volume.

    If an item has ``plain``, it holds the network's prediction, and ``pred`` the one after the active contour. Both get
    a Dice, and `use_contour` selects the one for the other scores. ``with_filter`` and ``without_filter`` each get a
    Dice that includes empty cases.
    """

    def __init__(
        self,
        classes: Sequence[str],
        use_contour: bool = False,
        tolerance: float = 2.0,
        quick: bool = False,
        regions: Regions | None = None,
    ) -> None:
        variants = {"dice_without_contour": "plain", "dice_with_contour": "pred"}
        super().__init__(classes, "pred" if use_contour else "plain", tolerance, quick, variants, regions)
        self.descriptions |= {
            "slice_dice": "Mean Dice over the volumes' slices with a lesion.",
            "dice_without_contour": "Without the active contour" + ("." if use_contour else ", as this run predicts."),
            "dice_with_contour": "After the active contour" + (", as this run predicts." if use_contour else "."),
            "all_dice_without_filter": "Without the filter, over all cases. A true negative case counts as 1.",
            "all_dice_with_filter": "The same without low-confidence lesions. Applied only if use_filter is set.",
        }

    def case(self, item: Mapping[str, Any]) -> dict[str, float]:
        row = super().case(item)
        if "plain" not in item:
            row.pop("dice_with_contour", None)
        for key in [key for key in ("without_filter", "with_filter") if key in item]:
            dice = self._compute_mean_dice(*_get_labeled_indices(item[key], item["label"]))
            row[f"all_dice_{key}"] = 1.0 if np.isnan(dice) else dice
        if item["label"].ndim == 4 and not self.quick:
            slice_axis = SliceView.of(item["label"]).order[0] - 1
            slices = zip(*(np.moveaxis(mask, slice_axis, 0) for mask in self._get_masks(item)), strict=True)
            slice_scores = [self._compute_mean_dice(*pair) for pair in slices if pair[1].any()]
            row |= {"slice_dice": compute_defined_mean(slice_scores), "lesion_slices": len(slice_scores)}
        return row

    def summary(self, table: Table) -> dict[str, float]:
        scores = super().summary(table)
        if "slice_dice" in table:
            scores["slice_dice"] = safe_divide(table["slice_dice"] * table["lesion_slices"], table["lesion_slices"])
        return scores


class VolumeScoring(SegmentationScoring):
    """`SegmentationScoring` of an item's ``final`` prediction, with every score also reported per class.

    An item's ``plain``, ``with_filter`` and ``with_crf`` each get a Dice, which shows the effect of each step.
    """

    def __init__(
        self, classes: Sequence[str], tolerance: float = 2.0, quick: bool = False, regions: Regions | None = None
    ) -> None:
        variants = {f"dice_{key}": key for key in ("plain", "with_filter", "with_crf")}
        super().__init__(classes, "final", tolerance, quick, variants, regions)
        self.descriptions |= {
            "dice": "Mean over the cases with a label, and within a case over its classes. A missed class counts as 0.",
            "false_alarm_rate": "Fraction of the cases with an empty label in which any voxel is predicted.",
            "hd95": "95th-percentile Hausdorff distance in mm. A missed class counts as the volume's diagonal.",
            "surface_dice": f"Fraction of both surfaces within {tolerance:g} mm of the other.",
            **{f"dice_of_{name}": "Mean over the cases in which either mask has this class." for name in self.regions},
            "dice_plain": "Without postprocessing.",
            "dice_with_filter": "After removing implausible components. Applied only if use_filter is set.",
            "dice_with_crf": "After the dense CRF. Applied only if use_crf is set.",
        }

    def tables(self, table: Table) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        rows, score_names = [], ("dice", "iou", "hd95", "surface_dice")
        for name in [name for name in self.regions if f"found_of_{name}" in table]:
            means = {key: compute_defined_mean(table[f"{key}_of_{name}"]) for key in score_names}
            counts = {key: table[f"{key}_of_{name}"] for key in _COMPONENT_COUNTS}
            case_count = int(np.count_nonzero(counts["lesions"]))
            rows.append({"class": name, "cases": case_count, **means, **_compute_detection_scores(counts)})
        return {"Classes": rows} if rows else {}

    def _select_class_scores(self, measures: dict[str, float]) -> dict[str, float]:
        return measures


def _select_classes(indices: np.ndarray, members: Sequence[int]) -> np.ndarray:
    mask = indices == members[0]  # `np.isin` makes three copies
    for index in members[1:]:
        mask |= indices == index
    return mask


def _get_labeled_indices(prediction: Any, label: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return both class-index tensors as arrays without a channel axis, in which ignored voxels are background."""
    arrays = [tensor.cpu().numpy()[0] for tensor in (prediction, label)]
    pred, target = (values if values.dtype == np.uint8 else values.astype(np.int16, copy=False) for values in arrays)
    return (pred * (target >= 0), target.clip(min=0)) if target.min() < 0 else (pred, target)


def _compute_detection_scores(table: Table) -> dict[str, float]:
    return {
        "lesion_sensitivity": safe_divide(table["found"], table["lesions"]),
        "false_lesions_per_case": compute_defined_mean(table["false_lesions"]),
    }
