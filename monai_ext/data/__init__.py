"""Readers, writers, data lists and datasets."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.data.datalist.cases import map_cases, read_cases
    from monai_ext.data.datalist.inputs import read_inputs
    from monai_ext.data.datalist.metastasis import read_metastasis_cases, read_metastasis_inputs
    from monai_ext.data.datalist.needle import read_needle_cases, simulated_evaluation, with_simulated_needles
    from monai_ext.data.datalist.patch_classes import find_tumor_classes, get_patch_classes
    from monai_ext.data.datalist.patients import group_cases, split_cases
    from monai_ext.data.datalist.slide_diagnoses import read_diagnosis_cases, read_diagnosis_inputs
    from monai_ext.data.datalist.spectra import read_spectra_cases, read_spectra_inputs
    from monai_ext.data.datalist.teeth import read_jaw_cases, read_jaw_inputs
    from monai_ext.data.datasets.feature_bags import FeatureBagDataset, collate_bags
    from monai_ext.data.datasets.lazy_spectra import LazySpectra
    from monai_ext.data.datasets.metastasis import LazyPatchDataset
    from monai_ext.data.datasets.needle import NeedleSiteDataset, join_samples
    from monai_ext.data.datasets.slices import SliceDataset
    from monai_ext.data.datasets.slide_labels import (
        SlideTruth,
        balanced_weights,
        find_unscaled_shapes,
        read_slide_truth,
        sample_patches,
    )
    from monai_ext.data.datasets.spectra import SpectrumDataset
    from monai_ext.data.datasets.volumes import VolumeCacheDataset
    from monai_ext.data.planning.lesions import inspect_lesion_case, plan_lesion_training
    from monai_ext.data.planning.spectra import plan_spectra_training
    from monai_ext.data.planning.spectra_axis import MassAxis
    from monai_ext.data.planning.spectra_calibration import MassCalibration
    from monai_ext.data.planning.spectra_reference import SpectrumReference
    from monai_ext.data.planning.volume_fingerprint import inspect_volume_case
    from monai_ext.data.planning.volumes import plan_volume_training
    from monai_ext.data.readers.dicom.labels import read_dicom_segments
    from monai_ext.data.readers.dicom.series import DicomSeries, list_dicom_series
    from monai_ext.data.readers.images import read_picture
    from monai_ext.data.readers.masks import read_mask
    from monai_ext.data.readers.scans import Scan, read_scan
    from monai_ext.data.readers.slide_features import SlideFeatures, read_slide_features
    from monai_ext.data.readers.slides.annotations import read_annotation
    from monai_ext.data.readers.slides.lookup import is_slide, open_slide
    from monai_ext.data.readers.slides.polygons import read_class_polygons, read_outlines
    from monai_ext.data.readers.slides.scaled import ScaledSlide
    from monai_ext.data.readers.slides.slide import Slide, SlideLevel
    from monai_ext.data.readers.slides.tissue import SlideTissue, find_tissue
    from monai_ext.data.readers.spectra.image_reader import ImzMLReader
    from monai_ext.data.readers.spectra.imzml import ImzML
    from monai_ext.data.readers.spectra.ion_images import read_ion_intensities
    from monai_ext.data.readers.spectra.labels import (
        PixelLabels,
        read_pixel_mask,
        read_pixel_polygons,
        read_pixel_table,
    )
    from monai_ext.data.readers.spectra.source import open_spectra
    from monai_ext.data.readers.spectra.text import TextSpectrum
    from monai_ext.data.readers.tables import read_table
    from monai_ext.data.readers.teeth.labels import JawLabels, read_jaw_labels
    from monai_ext.data.readers.teeth.lookup import read_mesh
    from monai_ext.data.readers.teeth.mesh import Mesh
    from monai_ext.data.readers.volumes import read_volume
    from monai_ext.data.views.slices import SliceView
    from monai_ext.data.views.tooth_measurements import JawMeasurements, measure_jaw
    from monai_ext.data.views.volumes import VolumeView
    from monai_ext.data.writers.segmentation import SegmentationWriter
    from monai_ext.data.writers.slide_annotations import write_asap_xml
    from monai_ext.data.writers.slide_heatmaps import SlideHeatmap
    from monai_ext.data.writers.slide_pyramid import write_pyramid
    from monai_ext.data.writers.spectra_imzml import write_imzml
    from monai_ext.data.writers.spectra_maps import to_pixel_map
    from monai_ext.data.writers.teeth import FoundTeeth, TeethWriter, write_mesh
    from monai_ext.utils.distributed import single_process
    from monai_ext.utils.errors import InputError, find_input_error, reading
    from monai_ext.utils.files import atomic_write, write_csv, write_json, write_text
    from monai_ext.utils.output_directory import claim_folder, refuse_to_overwrite
    from monai_ext.utils.paths import split_extension, unique_stems, visible_files
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "DicomSeries",
    "FeatureBagDataset",
    "FoundTeeth",
    "ImzML",
    "ImzMLReader",
    "InputError",
    "JawLabels",
    "JawMeasurements",
    "LazyPatchDataset",
    "LazySpectra",
    "MassAxis",
    "MassCalibration",
    "Mesh",
    "NeedleSiteDataset",
    "PixelLabels",
    "ScaledSlide",
    "Scan",
    "SegmentationWriter",
    "SliceDataset",
    "SliceView",
    "Slide",
    "SlideFeatures",
    "SlideHeatmap",
    "SlideLevel",
    "SlideTissue",
    "SlideTruth",
    "SpectrumDataset",
    "SpectrumReference",
    "TeethWriter",
    "TextSpectrum",
    "VolumeCacheDataset",
    "VolumeView",
    "atomic_write",
    "balanced_weights",
    "claim_folder",
    "collate_bags",
    "find_input_error",
    "find_tissue",
    "find_tumor_classes",
    "find_unscaled_shapes",
    "get_patch_classes",
    "group_cases",
    "inspect_lesion_case",
    "inspect_volume_case",
    "is_slide",
    "join_samples",
    "list_dicom_series",
    "map_cases",
    "measure_jaw",
    "open_slide",
    "open_spectra",
    "plan_lesion_training",
    "plan_spectra_training",
    "plan_volume_training",
    "read_annotation",
    "read_cases",
    "read_class_polygons",
    "read_diagnosis_cases",
    "read_diagnosis_inputs",
    "read_dicom_segments",
    "read_inputs",
    "read_ion_intensities",
    "read_jaw_cases",
    "read_jaw_inputs",
    "read_jaw_labels",
    "read_mask",
    "read_mesh",
    "read_metastasis_cases",
    "read_metastasis_inputs",
    "read_needle_cases",
    "read_outlines",
    "read_picture",
    "read_pixel_mask",
    "read_pixel_polygons",
    "read_pixel_table",
    "read_scan",
    "read_slide_features",
    "read_slide_truth",
    "read_spectra_cases",
    "read_spectra_inputs",
    "read_table",
    "read_volume",
    "reading",
    "refuse_to_overwrite",
    "sample_patches",
    "simulated_evaluation",
    "single_process",
    "split_cases",
    "split_extension",
    "to_pixel_map",
    "unique_stems",
    "visible_files",
    "with_simulated_needles",
    "write_asap_xml",
    "write_csv",
    "write_imzml",
    "write_json",
    "write_mesh",
    "write_pyramid",
    "write_text",
]
