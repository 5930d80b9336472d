"""Whole jobs: exploring spectra, and the experiments of the theses."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.apps.experiments import find_experiment, list_experiments
    from monai_ext.apps.spectra.images import SectionSummary, summarize_section, write_ion_images
    from monai_ext.apps.spectra.peak_matrix import PeakMatrix, export_anndata
    from monai_ext.apps.spectra.segmentation import Segmentation, segment_peak_matrix, segment_sections
    from monai_ext.apps.stain_comparison import compare_normalizers
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "PeakMatrix",
    "SectionSummary",
    "Segmentation",
    "compare_normalizers",
    "export_anndata",
    "find_experiment",
    "list_experiments",
    "segment_peak_matrix",
    "segment_sections",
    "summarize_section",
    "write_ion_images",
]
