"""Transforms, each with a dictionary form whose name ends in ``d``."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.transforms.dense_crf import ApplyDenseCRF, ApplyDenseCRFd
    from monai_ext.transforms.dictionary import DictionaryTransform, RandDictionaryTransform
    from monai_ext.transforms.metastasis.augment import (
        RandOrientedCrop,
        RandOrientedCropd,
        RandScannerJitter,
        RandScannerJitterd,
    )
    from monai_ext.transforms.metastasis.jpeg2000 import (
        JPEG2000Compress,
        JPEG2000Compressd,
        RandJPEG2000Compress,
        RandJPEG2000Compressd,
    )
    from monai_ext.transforms.metastasis.load import LoadPatch, LoadPatchd
    from monai_ext.transforms.metastasis.robustness import (
        RandScanArtifacts,
        RandScanArtifactsd,
        RandStainNormalize,
        RandStainNormalized,
    )
    from monai_ext.transforms.metastasis.slide_crf import SlideCRF, SlideCRFd, SlideCRFSettings
    from monai_ext.transforms.metastasis.slide_crf_search import ValidationGrid, search_slide_crf
    from monai_ext.transforms.needle.fit import FitNeedle, FitNeedled
    from monai_ext.transforms.needle.intensity import NormalizeUltrasound, NormalizeUltrasoundd, compress_echoes
    from monai_ext.transforms.needle.samples import RandNeedlePlanes, RandNeedleSlices
    from monai_ext.transforms.needle.scans import LoadNeedleCase, RandInsertNeedle, RandInsertNeedled
    from monai_ext.transforms.photos import LoadPhoto, LoadPhotod
    from monai_ext.transforms.segmentation.active_contour import ActiveContour, ActiveContourd
    from monai_ext.transforms.segmentation.lesion_filter import DropUnsureLesions, DropUnsureLesionsd
    from monai_ext.transforms.segmentation.most_likely import MostLikelyClass, MostLikelyClassd
    from monai_ext.transforms.segmentation.scan_intensity import RandScanIntensity, RandScanIntensityd
    from monai_ext.transforms.segmentation.scans import (
        LoadScan,
        LoadScand,
        LoadScanMask,
        LoadScanMaskd,
        NormalizeScan,
        NormalizeScand,
    )
    from monai_ext.transforms.segmentation.volume_cleanup import (
        BlockwiseCRF,
        BlockwiseCRFd,
        FilterPieces,
        FilterPiecesd,
    )
    from monai_ext.transforms.segmentation.volume_patch import RandVolumePatch, RandVolumePatchd
    from monai_ext.transforms.segmentation.warped_patch import RandWarpedPatch, RandWarpedPatchd
    from monai_ext.transforms.slide_features import LoadSlideFeaturesd, RandPatchSubset, RandPatchSubsetd
    from monai_ext.transforms.spectra.augment import (
        RandFancyPCA,
        RandFancyPCAd,
        RandSpectrumJitter,
        RandSpectrumJitterd,
    )
    from monai_ext.transforms.spectra.load import LoadSpectra, LoadSpectrad
    from monai_ext.transforms.spectra.peaks import (
        AlignSpectrum,
        AlignSpectrumd,
        BinSpectrum,
        BinSpectrumd,
        PickPeaks,
        PickPeaksd,
    )
    from monai_ext.transforms.spectra.pixel_crf import ApplyPixelCRF, ApplyPixelCRFd
    from monai_ext.transforms.spectra.signal import (
        NormalizeSpectrum,
        NormalizeSpectrumd,
        RemoveBaseline,
        RemoveBaselined,
        ResampleSpectrum,
        ResampleSpectrumd,
        SmoothSpectrum,
        SmoothSpectrumd,
    )
    from monai_ext.transforms.stain.augment import RandHSLJitter, RandHSLJitterd, RandStainJitter, RandStainJitterd
    from monai_ext.transforms.stain.base import StainNormalizer
    from monai_ext.transforms.stain.classical import (
        MacenkoNormalize,
        MacenkoNormalized,
        ReinhardNormalize,
        ReinhardNormalized,
        VahadaneNormalize,
        VahadaneNormalized,
    )
    from monai_ext.transforms.stain.classwise import (
        BejnordiNormalize,
        BejnordiNormalized,
        KhanNormalize,
        KhanNormalized,
    )
    from monai_ext.transforms.stain.dcgmm import DCGMMNormalize, DCGMMNormalized
    from monai_ext.transforms.stain.gan import GANNormalize, GANNormalized
    from monai_ext.transforms.stain.learned import LearnedNormalizer
    from monai_ext.transforms.stain.load import LoadRGB, LoadRGBd
    from monai_ext.transforms.stain.separate import SeparateStains, SeparateStainsd
    from monai_ext.transforms.stain.statistics import StainStatistics
    from monai_ext.transforms.stain.vae import VAENormalize, VAENormalized
    from monai_ext.transforms.teeth.crop import RandJawCropd
    from monai_ext.transforms.teeth.load import AlignJawd, LoadJawd, LoadJawLabelsd
    from monai_ext.transforms.teeth.vertices import LabelVerticesd
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "ActiveContour",
    "ActiveContourd",
    "AlignJawd",
    "AlignSpectrum",
    "AlignSpectrumd",
    "ApplyDenseCRF",
    "ApplyDenseCRFd",
    "ApplyPixelCRF",
    "ApplyPixelCRFd",
    "BejnordiNormalize",
    "BejnordiNormalized",
    "BinSpectrum",
    "BinSpectrumd",
    "BlockwiseCRF",
    "BlockwiseCRFd",
    "DCGMMNormalize",
    "DCGMMNormalized",
    "DictionaryTransform",
    "DropUnsureLesions",
    "DropUnsureLesionsd",
    "FilterPieces",
    "FilterPiecesd",
    "FitNeedle",
    "FitNeedled",
    "GANNormalize",
    "GANNormalized",
    "JPEG2000Compress",
    "JPEG2000Compressd",
    "KhanNormalize",
    "KhanNormalized",
    "LabelVerticesd",
    "LearnedNormalizer",
    "LoadJawLabelsd",
    "LoadJawd",
    "LoadNeedleCase",
    "LoadPatch",
    "LoadPatchd",
    "LoadPhoto",
    "LoadPhotod",
    "LoadRGB",
    "LoadRGBd",
    "LoadScan",
    "LoadScanMask",
    "LoadScanMaskd",
    "LoadScand",
    "LoadSlideFeaturesd",
    "LoadSpectra",
    "LoadSpectrad",
    "MacenkoNormalize",
    "MacenkoNormalized",
    "MostLikelyClass",
    "MostLikelyClassd",
    "NormalizeScan",
    "NormalizeScand",
    "NormalizeSpectrum",
    "NormalizeSpectrumd",
    "NormalizeUltrasound",
    "NormalizeUltrasoundd",
    "PickPeaks",
    "PickPeaksd",
    "RandDictionaryTransform",
    "RandFancyPCA",
    "RandFancyPCAd",
    "RandHSLJitter",
    "RandHSLJitterd",
    "RandInsertNeedle",
    "RandInsertNeedled",
    "RandJPEG2000Compress",
    "RandJPEG2000Compressd",
    "RandJawCropd",
    "RandNeedlePlanes",
    "RandNeedleSlices",
    "RandOrientedCrop",
    "RandOrientedCropd",
    "RandPatchSubset",
    "RandPatchSubsetd",
    "RandScanArtifacts",
    "RandScanArtifactsd",
    "RandScanIntensity",
    "RandScanIntensityd",
    "RandScannerJitter",
    "RandScannerJitterd",
    "RandSpectrumJitter",
    "RandSpectrumJitterd",
    "RandStainJitter",
    "RandStainJitterd",
    "RandStainNormalize",
    "RandStainNormalized",
    "RandVolumePatch",
    "RandVolumePatchd",
    "RandWarpedPatch",
    "RandWarpedPatchd",
    "ReinhardNormalize",
    "ReinhardNormalized",
    "RemoveBaseline",
    "RemoveBaselined",
    "ResampleSpectrum",
    "ResampleSpectrumd",
    "SeparateStains",
    "SeparateStainsd",
    "SlideCRF",
    "SlideCRFSettings",
    "SlideCRFd",
    "SmoothSpectrum",
    "SmoothSpectrumd",
    "StainNormalizer",
    "StainStatistics",
    "VAENormalize",
    "VAENormalized",
    "VahadaneNormalize",
    "VahadaneNormalized",
    "ValidationGrid",
    "compress_echoes",
    "search_slide_crf",
]
