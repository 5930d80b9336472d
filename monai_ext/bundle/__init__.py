"""Find, write, run and verify bundles."""

from typing import TYPE_CHECKING

from monai_ext.utils.lazy_namespace import export_lazily

if TYPE_CHECKING:
    from monai_ext.bundle.comparison import compare_bundles
    from monai_ext.bundle.compression_study import highest_safe_ratio, run_compression_study
    from monai_ext.bundle.context import own_root
    from monai_ext.bundle.crossval import cross_validate
    from monai_ext.bundle.data_format import describe_segmentation_format
    from monai_ext.bundle.demo import run_demo, write_demo_data
    from monai_ext.bundle.devices import for_all_processes
    from monai_ext.bundle.experiment import Experiment, Variant, run_experiment
    from monai_ext.bundle.export import Exported, export_bundle
    from monai_ext.bundle.initial_plan import read_earlier_plan
    from monai_ext.bundle.inspection import DataSummary, inspect_data
    from monai_ext.bundle.location import check_required_modules, find_bundle, list_bundles, list_presets, read_metadata
    from monai_ext.bundle.publish import Published, publish_bundle
    from monai_ext.bundle.results import refuse_earlier_results, write_results
    from monai_ext.bundle.run_directory import RunFolder
    from monai_ext.bundle.running import evaluate_bundle, infer_bundle, open_workflow, train_bundle
    from monai_ext.bundle.settings import parse_settings
    from monai_ext.bundle.split_record import held_out_cases
    from monai_ext.bundle.steps import run_in_folder
    from monai_ext.bundle.validation_split import move_pretrained_patients
    from monai_ext.bundle.verify import verify_bundle
    from monai_ext.bundle.weights import load_ensemble, load_network, load_weights, start_from, warn_if_simulated
    from monai_ext.data.identity.pending import pending_cases
    from monai_ext.utils.devices import choose_device
else:
    __getattr__, __dir__ = export_lazily(__name__)

__all__ = [
    "DataSummary",
    "Experiment",
    "Exported",
    "Published",
    "RunFolder",
    "Variant",
    "check_required_modules",
    "choose_device",
    "compare_bundles",
    "cross_validate",
    "describe_segmentation_format",
    "evaluate_bundle",
    "export_bundle",
    "find_bundle",
    "for_all_processes",
    "held_out_cases",
    "highest_safe_ratio",
    "infer_bundle",
    "inspect_data",
    "list_bundles",
    "list_presets",
    "load_ensemble",
    "load_network",
    "load_weights",
    "move_pretrained_patients",
    "open_workflow",
    "own_root",
    "parse_settings",
    "pending_cases",
    "publish_bundle",
    "read_earlier_plan",
    "read_metadata",
    "refuse_earlier_results",
    "run_compression_study",
    "run_demo",
    "run_experiment",
    "run_in_folder",
    "start_from",
    "train_bundle",
    "verify_bundle",
    "warn_if_simulated",
    "write_demo_data",
    "write_results",
]
