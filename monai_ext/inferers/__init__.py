"""Ways of running a model over inputs of any size."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.inferers.metastasis.calibration import PatchCalibration, load_patch_calibration
    from monai_ext.inferers.metastasis.findings import SlideAnalysis, SlideFindings
    from monai_ext.inferers.metastasis.heatmap import PatchProbabilityInferer, SlideHeatmapInferer
    from monai_ext.inferers.needle.search import NeedleInferer
    from monai_ext.inferers.needle.slices import MultiSliceInferer
    from monai_ext.inferers.needle.triplanar import TriplanarInferer
    from monai_ext.inferers.segmentation.locating import LocatingVolumeInferer
    from monai_ext.inferers.segmentation.padding import PaddingInferer, choose_size_multiple, choose_window_voxels
    from monai_ext.inferers.segmentation.slicewise import SlicewiseInferer
    from monai_ext.inferers.segmentation.volume import VolumeInferer
    from monai_ext.inferers.slide_features.classifier import BagProbabilityInferer
    from monai_ext.inferers.slide_features.embedder import SlideEmbedder
    from monai_ext.inferers.slide_features.files import embed_slides
    from monai_ext.inferers.slide_features.plan import plan_slide_training
    from monai_ext.inferers.slide_features.source import SlideFeatureSource
    from monai_ext.inferers.spectra import SpectraInferer
    from monai_ext.inferers.stain.files import make_normalizer, normalize_files
    from monai_ext.inferers.stain.model import StainInferer
    from monai_ext.inferers.stain.slide import normalize_slide
    from monai_ext.inferers.teeth.foveated import FoveatedInferer
    from monai_ext.inferers.teeth.instances import MaskMCNetInferer
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "BagProbabilityInferer",
    "FoveatedInferer",
    "LocatingVolumeInferer",
    "MaskMCNetInferer",
    "MultiSliceInferer",
    "NeedleInferer",
    "PaddingInferer",
    "PatchCalibration",
    "PatchProbabilityInferer",
    "SlicewiseInferer",
    "SlideAnalysis",
    "SlideEmbedder",
    "SlideFeatureSource",
    "SlideFindings",
    "SlideHeatmapInferer",
    "SpectraInferer",
    "StainInferer",
    "TriplanarInferer",
    "VolumeInferer",
    "choose_size_multiple",
    "choose_window_voxels",
    "embed_slides",
    "load_patch_calibration",
    "make_normalizer",
    "normalize_files",
    "normalize_slide",
    "plan_slide_training",
]
