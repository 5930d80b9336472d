"""Figures and the HTML report."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.visualize.attention import AttentionRenderer, SlideFigures, render_attention
    from monai_ext.visualize.calibration import plot_calibration
    from monai_ext.visualize.embedding import plot_feature_embedding
    from monai_ext.visualize.ion_images import plot_marker_images
    from monai_ext.visualize.lesions import LesionFigures
    from monai_ext.visualize.metastasis import MetastasisFigures
    from monai_ext.visualize.needle import NeedleFigures, NeedleWriter, plot_needle_plane
    from monai_ext.visualize.report import Report, best_median_worst, plot_history
    from monai_ext.visualize.saliency import SaliencyFigures
    from monai_ext.visualize.spectra import SpectraFigures, plot_markers
    from monai_ext.visualize.stain import plot_before_and_after, plot_nmi_boxes, stain_figures
    from monai_ext.visualize.teeth import ArchPicture, TeethFigures
    from monai_ext.visualize.volumes import VolumeFigures
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "ArchPicture",
    "AttentionRenderer",
    "LesionFigures",
    "MetastasisFigures",
    "NeedleFigures",
    "NeedleWriter",
    "Report",
    "SaliencyFigures",
    "SlideFigures",
    "SpectraFigures",
    "TeethFigures",
    "VolumeFigures",
    "best_median_worst",
    "plot_before_and_after",
    "plot_calibration",
    "plot_feature_embedding",
    "plot_history",
    "plot_marker_images",
    "plot_markers",
    "plot_needle_plane",
    "plot_nmi_boxes",
    "render_attention",
    "stain_figures",
]
