"""Keep the patients that a run's initial weights were trained on out of its validation set."""

import logging
from collections.abc import Mapping, Sequence

from monai_ext.bundle.identity import find_overlapping_patients, identify_cases
from monai_ext.bundle.location import find_source_bundle
from monai_ext.bundle.run_directory import RunFolder
from monai_ext.bundle.split_record import find_patients_among, list_training_entries, read_split
from monai_ext.data import InputError
from monai_ext.utils.files import StrPath

__all__ = ["move_pretrained_patients"]

logger = logging.getLogger(__name__)


def move_pretrained_patients(
    split: Mapping[str, Sequence[dict]], init: StrPath | None, run_folder: RunFolder
) -> Mapping[str, Sequence[dict]]:
    """Return `split` with the validation patients that `init` was trained on moved to the training set.

    Args:
        split: the result of `split_cases`.
        init: the bundle or weights file that provides the initial weights.
        run_folder: the run directory. A resumed run gets the split that it was started with.
    """
    if not split["val"]:
        return split
    if run_folder.resume and (stored_split := read_split(run_folder.path)):
        patients = find_patients_among(split["val"], stored_split.get("pretrained", []))
        patients -= find_overlapping_patients(identify_cases(split["val"]), stored_split["val"]) if patients else set()
    else:
        root = find_source_bundle(init)
        patients = find_patients_among(split["val"], list_training_entries(read_split(root)) if root else [])
    if not patients:
        return split
    if not (validation_cases := [case for case in split["val"] if case["patient"] not in patients]):
        raise InputError(
            f"{init}: was trained on all {len(patients)} validation patients, such as {min(patients)}; "
            "choose another --fold, or mark other patients as val in a data list"
        )
    logger.info("Moved %d validation patients to training: the initial weights were trained on them.", len(patients))
    moved_cases = [case for case in split["val"] if case["patient"] in patients]
    return {"train": [*split["train"], *moved_cases], "val": validation_cases}
