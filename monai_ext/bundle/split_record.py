"""Record the cases that a run was trained on, so that evaluation can exclude or flag their patients."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.bundle.identity import (
    find_overlapping_patients,
    identify_case_contents,
    identify_cases,
    remove_identifiers,
)
from monai_ext.bundle.location import FORMAT_VERSION, check_format, read_json
from monai_ext.data import InputError, split_extension
from monai_ext.data.identity.content import CONTENT_KEYS
from monai_ext.utils.files import StrPath

__all__ = ["held_out_cases"]

SPLIT_FILE = "split.json"
DIGESTS_FILE = "models/training_digests.json"
_BIAS_NOTE = "these scores are optimistically biased"


def describe_split(split: Mapping[str, Sequence[dict]], init: Path | None) -> dict:
    """Return the content of a run's split file. The training cases of `init` are recorded as ``pretrained``."""
    inherited = list_training_entries(read_split(init)) if init else []
    parts = {name: identify_case_contents(cases, True, inherited) for name, cases in split.items()}
    if leaked := find_overlapping_patients(parts["val"], inherited):
        raise InputError(
            f"{init}: was trained on {len(leaked)} of the validation patients, such as {min(leaked)}; validate on "
            "other patients, or train the built-in bundle with --init, which moves them to the training set"
        )
    return {"format_version": FORMAT_VERSION, **parts, "pretrained": inherited}


def is_same_split(split: Mapping[str, Sequence[dict]], stored_split: Mapping[str, Sequence[dict]]) -> bool:
    """Return whether `split` has the files, patients and labels of `stored_split`, without decoding any file."""
    return all(
        identify_cases(cases, with_labels=True)
        == [{key: value for key, value in entry.items() if key not in CONTENT_KEYS} for entry in stored_split[name]]
        for name, cases in split.items()
    )


def read_split(bundle_root: StrPath) -> dict:
    """Return the content of a run's split file or of a published bundle's digests, or else an empty dictionary."""
    for path in (Path(bundle_root, SPLIT_FILE), Path(bundle_root, DIGESTS_FILE)):
        if path.is_file():
            content = read_json(path)
            check_format(path, content.get("format_version"))
            return content
    return {}


def anonymize_split(split: Mapping[str, Any]) -> dict:
    """Return the content of `DIGESTS_FILE`: enough of `split` to recognize a case that one already has."""
    parts = {"train": list_training_entries(split), "val": split.get("val", [])}
    digests = {name: remove_identifiers(entries) for name, entries in parts.items()}
    return {"format_version": FORMAT_VERSION, "selected": split.get("selected", False), **digests}


def find_patients_among(cases: Sequence[dict], entries: Sequence[dict]) -> set[str]:
    """Return the patients of `cases` who have a file, or a converted copy of one, among the `entries` of a split."""
    return find_overlapping_patients(identify_case_contents(cases, references=entries), entries) if entries else set()


def held_out_cases(cases: Sequence[dict], bundle_root: StrPath, subset: str = "unseen") -> dict:
    """Return a dictionary with the ``cases`` to score and ``notes`` that describe the selection.

    Args:
        cases: the result of `read_cases`.
        bundle_root: the run directory.
        subset: ``unseen`` excludes the run's training patients and, if any case is marked ``test``, all other cases.
            ``val`` selects the run's validation cases, and ``all`` selects every case.
    """
    if subset not in ("unseen", "val", "all"):
        raise InputError(f"subset must be unseen, val or all, got {subset!r}")
    split, notes = read_split(bundle_root), []
    training_entries = list_training_entries(split)
    identities = identify_case_contents(cases, references=[*training_entries, *split.get("val", ())]) if split else []
    training_patients = find_overlapping_patients(identities, training_entries)
    validation_patients = find_overlapping_patients(identities, split.get("val", ()))
    selected = list(cases)
    if subset == "val":
        selected = [case for case in cases if case["patient"] in validation_patients]
    elif subset == "unseen":
        if test_cases := [case for case in cases if case.get("split") == "test"]:
            selected = test_cases
            notes.append("Only the cases marked 'test' are scored.")
        if excluded := training_patients & {case["patient"] for case in selected}:
            selected = [case for case in selected if case["patient"] not in training_patients]
            notes.append(f"{len(excluded)} patients that the model was trained on are excluded.")
    if cases and not selected:
        cause = (
            "none of these cases is in its validation set"
            if subset == "val"
            else "it was trained on all of these patients"
        )
        raise InputError(f"{bundle_root}: {cause}; pass other data, or --set subset=all to score them anyway")
    patients = {case["patient"] for case in selected}
    if patients & training_patients:
        notes.append(f"{len(patients & training_patients)} of the patients are in the training data, so {_BIAS_NOTE}.")
    elif name_matches := _find_name_matches(selected, training_entries):
        notes.append(
            f"{len(name_matches)} patients have the name of a training patient or file, but different content; "
            f"if they are the same people, {_BIAS_NOTE}."
        )
    if patients & validation_patients and split.get("selected"):
        notes.append(
            f"{len(patients & validation_patients)} of the patients were also used to select the weights "
            "and postprocessing."
        )
    return {"cases": selected, "notes": notes}


def check_patients_held_out(cases: Sequence[dict], bundle_root: StrPath) -> None:
    """Raise `InputError` if the run `bundle_root` was trained on any patient of `cases`."""
    if training_patients := find_patients_among(cases, list_training_entries(read_split(bundle_root))):
        raise InputError(
            f"{bundle_root}: was trained on {len(training_patients)} of these patients, "
            f"such as {min(training_patients)}, "
            "so no fold could hold them out; initialize from a run on other patients"
        )


def list_training_entries(split: Mapping[str, Sequence[dict]]) -> list[dict]:
    """Return the entries of `split` that the weights were trained on, including those of their initial weights."""
    return [*split.get("pretrained", ()), *split.get("train", ())]


def _find_name_matches(cases: Sequence[dict], training_entries: Sequence[dict]) -> set[str]:
    """Return the patients whose ID or file stem occurs in training. Resampling changes a digest, but not a name."""
    training_entries = [entry for entry in training_entries if "patient" in entry]  # published digests have no names
    patients, stems = (
        {entry["patient"] for entry in training_entries},
        [split_extension(entry["file"])[0] for entry in training_entries],
    )
    unique_stems = {stem for stem, count in Counter(stems).items() if count == 1}  # skips generic stems such as "image"
    return {
        case["patient"]
        for case in cases
        if case["patient"] in patients or split_extension(case["image"])[0] in unique_stems
    }
