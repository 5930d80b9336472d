"""Scores and their intervals."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.metrics.metastasis.binary import binary_auc, binary_scores
    from monai_ext.metrics.metastasis.froc import FROCTargets, froc_curve, froc_score
    from monai_ext.metrics.metastasis.lesions import Lesion, find_lesions
    from monai_ext.metrics.metastasis.scoring import MetastasisScoring
    from monai_ext.metrics.metastasis.staging import (
        pn_stage,
        read_camelyon17,
        slide_class,
        stage_kappa,
        write_camelyon17,
    )
    from monai_ext.metrics.needle import NeedleScoring, needle_errors, voxel_scores
    from monai_ext.metrics.scoring import Scoring, bootstrap_intervals, to_table
    from monai_ext.metrics.segmentation.overlap import lesion_counts, overlap_scores, surface_scores
    from monai_ext.metrics.segmentation.saliency import SaliencyScoring, f_measure, roc_curve
    from monai_ext.metrics.segmentation.scoring import LesionScoring, SegmentationScoring, VolumeScoring
    from monai_ext.metrics.slide_classification import SlideScoring
    from monai_ext.metrics.spectra.markers import attribute_bins, find_markers, pool_markers
    from monai_ext.metrics.spectra.scoring import SpectraScoring
    from monai_ext.metrics.stain.constancy import nmi_spread, normalized_median_intensity, score_normalization
    from monai_ext.metrics.stain.regions import find_nuclei, find_stain_regions
    from monai_ext.metrics.stain.scoring import StainScoring
    from monai_ext.metrics.teeth.overlap import box_average_precision, tooth_scores
    from monai_ext.metrics.teeth.scoring import TeethScoring
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "FROCTargets",
    "Lesion",
    "LesionScoring",
    "MetastasisScoring",
    "NeedleScoring",
    "SaliencyScoring",
    "Scoring",
    "SegmentationScoring",
    "SlideScoring",
    "SpectraScoring",
    "StainScoring",
    "TeethScoring",
    "VolumeScoring",
    "attribute_bins",
    "binary_auc",
    "binary_scores",
    "bootstrap_intervals",
    "box_average_precision",
    "f_measure",
    "find_lesions",
    "find_markers",
    "find_nuclei",
    "find_stain_regions",
    "froc_curve",
    "froc_score",
    "lesion_counts",
    "needle_errors",
    "nmi_spread",
    "normalized_median_intensity",
    "overlap_scores",
    "pn_stage",
    "pool_markers",
    "read_camelyon17",
    "roc_curve",
    "score_normalization",
    "slide_class",
    "stage_kappa",
    "surface_scores",
    "to_table",
    "tooth_scores",
    "voxel_scores",
    "write_camelyon17",
]
