"""An evaluator for whole slides and patches together."""

from dataclasses import replace
from typing import Any

from monai_ext.engines.case_evaluator import CaseEvaluator
from monai_ext.inferers import SlideHeatmapInferer

__all__ = ["SlideEvaluator"]


class SlideEvaluator(CaseEvaluator):
    """A `CaseEvaluator` in which a case with ``is_slide`` gets a ``heatmap`` instead of ``pred``.

    The heatmaps of an ensemble are averaged on this network's grid. A slide is rejected if half the members reject it.

    Args:
        slide_inferer: computes the heatmap of a slide.
        kwargs: passed to `CaseEvaluator`.
    """

    def __init__(self, slide_inferer: SlideHeatmapInferer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.slide_inferer = slide_inferer

    def predict(self, case: dict) -> dict[str, Any]:
        if not case.get("is_slide"):
            return super().predict(case)
        return {**case, "heatmap": self.slide_inferer(case["image"], self.network, case.get("mpp"))}  # type: ignore[arg-type]

    def process(self, case: dict) -> dict[str, Any]:
        if not case.get("is_slide"):
            return super().process(case)
        item = self.predict(case)
        heatmap, weight = item["heatmap"], 1 / (len(self.ensemble) + 1)
        totals = [values * weight for values in (heatmap.tumor, *(heatmap.classes or {}).values())]
        rejections = [heatmap.rejection]
        for other in (member.predict(case)["heatmap"] for member in self.ensemble):
            rejections.append(other.rejection)
            for total, values in zip(totals, (other.tumor, *(other.classes or {}).values()), strict=True):
                total += heatmap.sample(values, other.step) * heatmap.tissue * weight
        classes = heatmap.classes and dict(zip(heatmap.classes, totals[1:], strict=True))
        rejections = list(filter(None, rejections))
        rejection = rejections[0] if len(rejections) * weight >= 0.5 else None
        item["heatmap"] = replace(heatmap, tumor=totals[0], classes=classes, rejection=rejection)
        return item if self.postprocessing is None else self.postprocessing(item)
