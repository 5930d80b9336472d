"""Losses that MONAI lacks."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.losses.dcgmm import DCGMMLoss
    from monai_ext.losses.deep_supervision import MultiLevelLoss
    from monai_ext.losses.lesion_dice import LesionDiceLoss, dice_error
    from monai_ext.losses.named import BalancedCrossEntropyLoss, segmentation_loss
    from monai_ext.losses.patch_loss import PatchLoss, false_positive_margin
    from monai_ext.losses.penalized import PenalizedCrossEntropy
    from monai_ext.losses.soft_labels import SoftLabelLoss
    from monai_ext.losses.stain_gan import StainGANLoss
    from monai_ext.losses.stain_vae import StainVAELoss
    from monai_ext.losses.teeth import FoveatedLoss, MaskMCNetLoss
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "BalancedCrossEntropyLoss",
    "DCGMMLoss",
    "FoveatedLoss",
    "LesionDiceLoss",
    "MaskMCNetLoss",
    "MultiLevelLoss",
    "PatchLoss",
    "PenalizedCrossEntropy",
    "SoftLabelLoss",
    "StainGANLoss",
    "StainVAELoss",
    "dice_error",
    "false_positive_margin",
    "segmentation_loss",
]
