"""Networks and their blocks."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.networks.attention_mil import AttentionMIL
    from monai_ext.networks.blocks import BottleneckDenseBlock, ConvUnit, DilatedPyramid
    from monai_ext.networks.dense_crf import DenseCRF
    from monai_ext.networks.encoders.patch_encoder import PatchEncoder, load_encoder
    from monai_ext.networks.encoders.spec import EncoderSpec, resolve_encoder
    from monai_ext.networks.features import extract_features
    from monai_ext.networks.metastasis.adapter import PatchClassifierAdapter, adapt_patch_classifier
    from monai_ext.networks.metastasis.base import PatchClassifier, PatchDescription
    from monai_ext.networks.metastasis.encoder_classifier import EncoderPatchNet
    from monai_ext.networks.metastasis.ensemble import PatchEnsemble
    from monai_ext.networks.metastasis.inception import InceptionPatchNet
    from monai_ext.networks.metastasis.oriented import OrientedPatchNet
    from monai_ext.networks.metastasis.residual import ResidualPatchNet
    from monai_ext.networks.needle.deconvnet import project_features
    from monai_ext.networks.needle.fcn import MultiSliceFCN
    from monai_ext.networks.needle.gabor import GaborClassifier
    from monai_ext.networks.needle.triplanar import TriplanarCNN
    from monai_ext.networks.points.backbones import PointBackbone, PointCNN, PointNet
    from monai_ext.networks.points.monte_carlo import MaxPoolCoupling, MonteCarloConv
    from monai_ext.networks.points.xconv import XConvolution, XTransform
    from monai_ext.networks.segmentation.active_contour import ActiveContourLayer
    from monai_ext.networks.segmentation.dilated_dense_unet import DilatedDenseUNet
    from monai_ext.networks.segmentation.dilated_dense_vnet import DilatedDenseVNet
    from monai_ext.networks.spectra.isotope import IsotopeNet, dilations_for_field
    from monai_ext.networks.spectra.pca_lda import PCALDA
    from monai_ext.networks.spectra.recurrent import SpectrumLSTM
    from monai_ext.networks.stain.classifier import TissueClassifier
    from monai_ext.networks.stain.dcgmm import DCGMM
    from monai_ext.networks.stain.gan import StainGAN
    from monai_ext.networks.stain.model import StainModel
    from monai_ext.networks.stain.vae import StainVAE
    from monai_ext.networks.teeth.boxes import ToothProposer
    from monai_ext.networks.teeth.mask_mcnet import MaskMCNet
    from monai_ext.networks.teeth.pose import JawPoseNet
    from monai_ext.networks.teeth.priors import ArchPriors
    from monai_ext.networks.teeth.semantic import LayoutDiscriminator, ToothSegmenter, label_statistics
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "DCGMM",
    "PCALDA",
    "ActiveContourLayer",
    "ArchPriors",
    "AttentionMIL",
    "BottleneckDenseBlock",
    "ConvUnit",
    "DenseCRF",
    "DilatedDenseUNet",
    "DilatedDenseVNet",
    "DilatedPyramid",
    "EncoderPatchNet",
    "EncoderSpec",
    "GaborClassifier",
    "InceptionPatchNet",
    "IsotopeNet",
    "JawPoseNet",
    "LayoutDiscriminator",
    "MaskMCNet",
    "MaxPoolCoupling",
    "MonteCarloConv",
    "MultiSliceFCN",
    "OrientedPatchNet",
    "PatchClassifier",
    "PatchClassifierAdapter",
    "PatchDescription",
    "PatchEncoder",
    "PatchEnsemble",
    "PointBackbone",
    "PointCNN",
    "PointNet",
    "ResidualPatchNet",
    "SpectrumLSTM",
    "StainGAN",
    "StainModel",
    "StainVAE",
    "TissueClassifier",
    "ToothProposer",
    "ToothSegmenter",
    "TriplanarCNN",
    "XConvolution",
    "XTransform",
    "adapt_patch_classifier",
    "dilations_for_field",
    "extract_features",
    "label_statistics",
    "load_encoder",
    "project_features",
    "resolve_encoder",
]
