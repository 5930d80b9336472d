"""Training and evaluation steps that MONAI's engines lack."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.engines.case_evaluator import CaseEvaluator
    from monai_ext.engines.conv_muon import ConvMuon
    from monai_ext.engines.data_loader import create_training_loader
    from monai_ext.engines.graph_trainer import CudaGraphTrainer
    from monai_ext.engines.jaw_batch import JawPrepareBatch, collate_jaws
    from monai_ext.engines.mixed_precision import MixedPrecisionInferer
    from monai_ext.engines.slide_evaluator import SlideEvaluator
    from monai_ext.engines.stain_batch import StainPrepareBatch
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "CaseEvaluator",
    "ConvMuon",
    "CudaGraphTrainer",
    "JawPrepareBatch",
    "MixedPrecisionInferer",
    "SlideEvaluator",
    "StainPrepareBatch",
    "collate_jaws",
    "create_training_loader",
]
