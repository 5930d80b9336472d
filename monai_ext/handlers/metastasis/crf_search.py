"""Tune the slide CRF on the validation slides when training ends."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from monai_ext.bundle import load_weights
from monai_ext.data import read_slide_truth
from monai_ext.data.datasets.slide_labels import ANNOTATION_CELL_UM
from monai_ext.inferers import SlideAnalysis, SlideHeatmapInferer
from monai_ext.metrics import FROCTargets, froc_score
from monai_ext.metrics.metastasis.scoring import count_overlap, match_lesions
from monai_ext.networks import PatchClassifier
from monai_ext.transforms import SlideCRFSettings, ValidationGrid, search_slide_crf
from monai_ext.utils.distributed import get_process_rank
from monai_ext.utils.files import StrPath

__all__ = ["SlideCRFSearch", "tune_slide_crf"]

logger = logging.getLogger(__name__)


class SlideCRFSearch:
    """Run `tune_slide_crf` with a run's selected weights, before `RunWriter` writes the run's configs.

    Args:
        cases: the validation cases. Those with polygon annotations or masks are used.
        network: the network that is being trained.
        inferer: see `tune_slide_crf`.
        analysis: see `tune_slide_crf`.
        output_dir: the run directory.
        resolved: the config values that the run stores; this handler sets ``crf`` and ``use_crf`` in it.
        slides: the maximum number of slides, each of which takes 25 CRF runs. 0 disables the search.
    """

    def __init__(
        self,
        cases: Sequence[dict],
        network: PatchClassifier,
        inferer: SlideHeatmapInferer,
        analysis: SlideAnalysis,
        output_dir: StrPath,
        resolved: dict[str, Any],
        slides: int = 6,
    ) -> None:
        self.cases = [case for case in cases if isinstance(case["label"], Path)][:slides]
        self.network, self.inferer, self.analysis = network, inferer, analysis
        self.output_dir, self.resolved = output_dir, resolved

    def attach(self, engine: Any) -> None:
        if self.cases and get_process_rank() == 0:
            engine.add_event_handler(Events.COMPLETED, self._tune_crf)

    def _tune_crf(self) -> None:
        load_weights(network := deepcopy(self.network), self.output_dir)
        if result := tune_slide_crf(self.cases, network, self.inferer, self.analysis):
            best_settings, rows = result
            baseline_score, crf_score = rows[0]["score"], max(row["score"] for row in rows[1:])
            logger.info("Mean of FROC and Dice: %.3f without CRF, %.3f with the best CRF.", baseline_score, crf_score)
            self.resolved["use_crf"] = crf_score > baseline_score
            if crf_score > baseline_score:
                self.resolved["crf"] = best_settings.to_dict()


def tune_slide_crf(
    cases: Sequence[dict], network: PatchClassifier, inferer: SlideHeatmapInferer, analysis: SlideAnalysis
) -> tuple[SlideCRFSettings, list[dict[str, Any]]] | None:
    """Run `search_slide_crf` to maximize the mean of FROC and Dice. Return None if no slide has tumor.

    Args:
        cases: slides from `read_metastasis_cases`, each annotated or normal.
        network: the trained patch classifier.
        inferer: computes the heatmaps; it must keep descriptors.
        analysis: provides the thresholds and the CRF settings that are not searched.
    """
    slides, grids = [], []
    for case in cases:
        heatmap = inferer(case["image"], network, case["mpp"])
        if annotation := read_slide_truth(case, heatmap):
            slides.append((heatmap, annotation, FROCTargets(annotation.mask, ANNOTATION_CELL_UM)))
            mask = heatmap.sample(annotation.mask, annotation.step)
            grids.append(ValidationGrid(heatmap.tumor, heatmap.tissue, heatmap.low, heatmap.high, mask))
    if not any(grid.truth.any() for grid in grids):
        return None

    def compute_score(maps: list[np.ndarray]) -> float:
        matches, counts = [], np.zeros(3)
        for (heatmap, annotation, targets), refined in zip(slides, maps, strict=True):
            findings = analysis.findings(heatmap, refined)
            matches.append(match_lesions(targets, annotation, findings.candidates))
            counts += count_overlap(findings.heatmap, findings.threshold, annotation)
        hits, false_positives = map(np.concatenate, zip(*matches, strict=True))
        return float(np.nanmean([froc_score(hits, false_positives, len(slides)), 2 * counts[0] / counts[1:].sum()]))

    settings = replace(analysis.crf or SlideCRFSettings(), cell_um=float(slides[0][0].cell_um.mean()))
    return search_slide_crf(grids, settings, score=compute_score)
