"""Ignite handlers."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.handlers.budget import TimeBudget, WarmupDecaySchedule
    from monai_ext.handlers.feature_embedding import FeatureEmbedding, PatchFeatureEmbedding, SpectraFeatureEmbedding
    from monai_ext.handlers.losses import LossMonitor
    from monai_ext.handlers.metastasis.calibration import PatchCalibrator, fit_patch_calibration
    from monai_ext.handlers.metastasis.crf_search import SlideCRFSearch, tune_slide_crf
    from monai_ext.handlers.metastasis.rescan import FalsePositiveRescan
    from monai_ext.handlers.metastasis.writer import MetastasisWriter
    from monai_ext.handlers.mining import HardExampleMining, false_positive_peak
    from monai_ext.handlers.monitoring import ProgressReporter, TensorBoardLog
    from monai_ext.handlers.needle.calibration import NeedleCalibrator
    from monai_ext.handlers.needle.harvest import FalsePositiveHarvester
    from monai_ext.handlers.prediction_table import PredictionTable
    from monai_ext.handlers.prediction_writer import PredictionWriter
    from monai_ext.handlers.results_writer import ReportWriter
    from monai_ext.handlers.run_handlers import RunHandlers
    from monai_ext.handlers.run_writer import RunWriter
    from monai_ext.handlers.seeding import EpochSeeder
    from monai_ext.handlers.slide_calibration import SlideCalibrator
    from monai_ext.handlers.slide_classification import EncoderWriter, SlidePredictionWriter
    from monai_ext.handlers.spectra.fitting import ClosedFormFit
    from monai_ext.handlers.spectra.markers import MarkerWriter, read_markers
    from monai_ext.handlers.spectra.writer import SpectraWriter
    from monai_ext.handlers.stain_template import StainTemplateFitter
    from monai_ext.handlers.validation import CaseScores, PeriodicValidation
    from monai_ext.handlers.volume_table import VolumeTable
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "CaseScores",
    "ClosedFormFit",
    "EncoderWriter",
    "EpochSeeder",
    "FalsePositiveHarvester",
    "FalsePositiveRescan",
    "FeatureEmbedding",
    "HardExampleMining",
    "LossMonitor",
    "MarkerWriter",
    "MetastasisWriter",
    "NeedleCalibrator",
    "PatchCalibrator",
    "PatchFeatureEmbedding",
    "PeriodicValidation",
    "PredictionTable",
    "PredictionWriter",
    "ProgressReporter",
    "ReportWriter",
    "RunHandlers",
    "RunWriter",
    "SlideCRFSearch",
    "SlideCalibrator",
    "SlidePredictionWriter",
    "SpectraFeatureEmbedding",
    "SpectraWriter",
    "StainTemplateFitter",
    "TensorBoardLog",
    "TimeBudget",
    "VolumeTable",
    "WarmupDecaySchedule",
    "false_positive_peak",
    "fit_patch_calibration",
    "read_markers",
    "tune_slide_crf",
]
