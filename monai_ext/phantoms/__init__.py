"""Seeded synthetic data for demos and tests."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.phantoms.histology import SYNTHETIC_LABS, HistologyPhantom, SyntheticLab, histology_phantom
    from monai_ext.phantoms.lesions import lesion_phantom, write_lesion_phantoms
    from monai_ext.phantoms.needle.insert import NeedleSimulator
    from monai_ext.phantoms.needle.tissue import speckle_backgrounds, speckle_phantom, write_needle_phantoms
    from monai_ext.phantoms.scenes import scene_phantom, write_scene_phantoms
    from monai_ext.phantoms.slide_diagnoses import write_diagnosis_phantoms
    from monai_ext.phantoms.slides import slide_phantom, write_slide_phantoms
    from monai_ext.phantoms.spectra import MaldiSection, maldi_phantom, planted_markers, write_maldi_phantoms
    from monai_ext.phantoms.stain_labs import write_stain_phantoms
    from monai_ext.phantoms.teeth import arch_phantom, write_teeth_phantoms
    from monai_ext.phantoms.volumes import volume_phantom, write_volume_phantoms
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "SYNTHETIC_LABS",
    "HistologyPhantom",
    "MaldiSection",
    "NeedleSimulator",
    "SyntheticLab",
    "arch_phantom",
    "histology_phantom",
    "lesion_phantom",
    "maldi_phantom",
    "planted_markers",
    "scene_phantom",
    "slide_phantom",
    "speckle_backgrounds",
    "speckle_phantom",
    "volume_phantom",
    "write_diagnosis_phantoms",
    "write_lesion_phantoms",
    "write_maldi_phantoms",
    "write_needle_phantoms",
    "write_scene_phantoms",
    "write_slide_phantoms",
    "write_stain_phantoms",
    "write_teeth_phantoms",
    "write_volume_phantoms",
]
