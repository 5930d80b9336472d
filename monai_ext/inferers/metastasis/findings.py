"""Extract lesions and the slide class from a heatmap, without and with the dense CRF."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from monai_ext.data import InputError, SlideHeatmap, open_slide, read_slide_truth
from monai_ext.inferers.metastasis.boundary import refine_lesion
from monai_ext.metrics import Lesion, find_lesions, slide_class
from monai_ext.metrics.metastasis.lesions import compute_local_scores
from monai_ext.transforms import SlideCRF, SlideCRFSettings

__all__ = ["SlideAnalysis", "SlideFindings"]


@dataclass(frozen=True)
class SlideFindings:
    """The lesions and the slide-level prediction of one heatmap.

    Attributes:
        heatmap: the probabilities, refined if a CRF was applied.
        threshold: the probability at the lesion boundaries.
        candidates: every connected component above `threshold`, for the FROC curve.
        lesions: the candidates whose score reaches ``min_score``; none for a rejected slide.
        probability: the slide's tumor probability, which is the maximum local score.
    """

    heatmap: SlideHeatmap
    threshold: float
    candidates: list[Lesion]
    lesions: list[Lesion]
    probability: float

    @property
    def largest_mm(self) -> float:
        """The diameter of the largest lesion; 0 if there is none."""
        return max((lesion.diameter_mm for lesion in self.lesions), default=0.0)

    @property
    def rejection(self) -> str | None:
        """The reason why the slide has no class, or None."""
        return self.heatmap.rejection

    @property
    def slide_class(self) -> str | None:
        """``negative``, ``itc``, ``micro`` or ``macro``; None for a rejected slide."""
        return None if self.rejection else slide_class(self.largest_mm)


class SlideAnalysis:
    """Add ``findings``, with the keys ``without_crf`` and ``with_crf``, to an item that has a ``heatmap``.

    A labeled slide also gets its `SlideTruth` as ``truth``. A patch is returned unchanged.

    Args:
        threshold: cells with a higher tumor probability form lesions.
        min_score: a lesion with a lower score is neither reported nor staged.
        crf: the fields of `SlideCRFSettings`; the cell size comes from the heatmap. None disables the CRF.
        refine_boundaries: measure each lesion after refining its boundary on the pixels of the item's ``image``.
    """

    def __init__(
        self,
        threshold: float = 0.5,
        min_score: float = 0.9,
        crf: Mapping[str, Any] | None = None,
        refine_boundaries: bool = False,
    ) -> None:
        if not (0 < threshold < 1 and 0 <= min_score <= 1):
            raise InputError(f"threshold and min_score must lie between 0 and 1, got {threshold} and {min_score}")
        self.threshold, self.min_score, self.refine_boundaries = threshold, min_score, refine_boundaries
        confident = max(threshold, (crf or {}).get("confident", SlideCRFSettings.confident))
        thresholds = {"threshold": threshold, "confident": confident}
        self.crf = None if crf is None else SlideCRFSettings.from_dict({**crf, **thresholds})

    def __call__(self, item: dict) -> dict:
        if (heatmap := item.get("heatmap")) is None:
            return item
        findings = {"without_crf": self.findings(heatmap)}
        if self.crf is not None:
            findings["with_crf"] = self.findings(heatmap, _apply_crf(heatmap, self.crf))
        if self.refine_boundaries and any(variant.lesions for variant in findings.values()):
            with open_slide(item["image"]) as slide:
                for variant in findings.values():
                    variant.lesions[:] = [refine_lesion(lesion, heatmap, slide) for lesion in variant.lesions]
        annotation = {"truth": read_slide_truth(item, heatmap)} if "label" in item else {}
        return {**item, **annotation, "findings": findings}

    def findings(self, heatmap: SlideHeatmap, refined: np.ndarray | None = None) -> SlideFindings:
        """Extract the findings of `heatmap`, or of its CRF output `refined` if that is given."""
        ranking = heatmap.tumor
        if refined is not None:
            # The CRF saturates positive cells toward 1, so it may lower a score but not raise it.
            heatmap, ranking = replace(heatmap, tumor=refined), np.minimum(heatmap.tumor, refined)
        candidates = find_lesions(heatmap, self.threshold, ranking)
        lesions = [lesion for lesion in candidates if lesion.score >= self.min_score and not heatmap.rejection]
        return SlideFindings(heatmap, self.threshold, candidates, lesions, float(compute_local_scores(ranking).max()))


def _apply_crf(heatmap: SlideHeatmap, settings: SlideCRFSettings) -> np.ndarray:
    """Return the CRF's probabilities. Background rows and columns beyond its radius are cropped to save memory."""
    filter_size = 2 * math.ceil(3 * settings.sigma) + 1
    crop = np.ix_(*(ndimage.maximum_filter1d(heatmap.tissue.any(axis), filter_size) for axis in (1, 0)))
    refined = np.zeros_like(heatmap.tumor)
    if heatmap.tissue.any():
        crf = SlideCRF(replace(settings, cell_um=float(heatmap.cell_um.mean())))
        refined[crop] = crf(heatmap.tumor[crop], heatmap.tissue[crop], heatmap.low, heatmap.high)
    return refined
