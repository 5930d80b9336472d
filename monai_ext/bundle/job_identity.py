"""Identify the weights and settings of a running inference config."""

from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_ext.bundle.context import get_running_config
from monai_ext.bundle.location import WEIGHTS, find_bundle, list_members, read_config
from monai_ext.data.identity.file_digests import compute_files_digest, compute_value_digest
from monai_ext.data.identity.result_record import JobIdentity

# These select the inputs, the outputs and the hardware, or accept a rejected input. They change no prediction.
NEUTRAL_IDS = (
    *("_desc_", "bundle_root", "dataset_dir", "output_dir", "resume", "device", "num_workers"),
    *("probabilities", "patient_pattern", "slide_dir", "feature_dir", "slide_column"),
    *("check_modality", "trust_features", "encoder_weights"),
)
INPUT_IDS = ("mpp", "series")  # properties of the inputs, which may differ between the batches of one table


def identify_job(parser: ConfigParser) -> JobIdentity:
    """Return the digests of the config that `parser` runs. They do not depend on the location of any bundle."""
    settings = _remove_neutral_ids(get_running_config())
    additional_runs = parser.get_parsed_content("ensemble") if settings.pop("ensemble", None) else []
    runs = [find_bundle(run) for run in (parser.get_parsed_content("bundle_root"), *additional_runs)]
    members = [member for run in runs for member in (run, *list_members(run))]
    input_settings = [settings.pop(key, None) for key in INPUT_IDS]
    member_settings = [_remove_neutral_ids(read_config(member, "inference")) for member in members[1:]]
    # A config may load its weights from elsewhere; their path is then one of its settings.
    weights = [member / WEIGHTS for member in members if Path(member, WEIGHTS).is_file()]
    return JobIdentity(
        compute_files_digest(weights),
        compute_value_digest([settings, *member_settings]),
        compute_value_digest(input_settings),
    )


def _remove_neutral_ids(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in sorted(config) if key not in NEUTRAL_IDS}
