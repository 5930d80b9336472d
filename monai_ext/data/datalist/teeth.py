"""Case lists of jaws: pair scans with label files, and group scans by patient."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from monai_ext.data.datalist.cases import collect_cases, read_cases
from monai_ext.data.datalist.inputs import read_inputs
from monai_ext.data.datalist.layouts import NO_IMAGE_REASON, check_single_label, pair_files
from monai_ext.data.datalist.patients import guess_patients
from monai_ext.data.datalist.skipped import log_skipped_files
from monai_ext.data.datalist.teeth3ds import apply_official_split, collect_teeth3ds_cases
from monai_ext.data.readers.file_types import find_images
from monai_ext.data.readers.teeth.labels import LABEL_EXTENSIONS, contains_labels
from monai_ext.data.readers.teeth.lookup import MESH_EXTENSIONS
from monai_ext.ops.teeth.arch import TEETH_PER_JAW
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import visible_files

__all__ = ["read_jaw_cases", "read_jaw_inputs"]

logger = logging.getLogger(__name__)

# Maximum RMS difference between the pairwise tooth distances of two scans of one jaw. In the 133 jaws of 3D-IOSSeg,
# the two duplicates differ by 0.03 and 0.08 mm, and the most similar distinct jaws by 0.41 mm.
SAME_JAW_MM = 0.2
MIN_SHARED_TEETH = 10
_TOOTH_MESH = re.compile(r"/([^/]+)_teeth/\1_\d\d_pred\.ply$")  # an output of `TeethWriter`
_OUTPUT_SUFFIXES = ("_pred", "_prob")
_JAW_WORD = re.compile(
    r"(?i:upper|lower|maxill(?:ary|a)|mandib(?:ular|ula|le)|oberkiefer|unterkiefer)"
    r"|(?<![A-Za-z])(?i:[ul]|max|man|mand|ok|uk)(?![A-Za-z])"
)


def read_jaw_inputs(sources: StrPath | Sequence[StrPath] | None, output_dir: StrPath | None = None) -> list[dict]:
    """List the meshes in `sources`, which are files, directories or case lists; see `read_inputs`."""
    cases = read_inputs(sources, MESH_EXTENSIONS, output_dir)
    return [case for case in cases if not _TOOTH_MESH.search(case["image"].as_posix())]


def read_jaw_cases(
    source: StrPath | None, inspect: Callable[[dict], dict], patient_pattern: str | None = None
) -> list[dict]:
    """Read a directory or case list like `read_cases`. A case without ``label`` has its labels in the mesh file.

    Files whose paths differ only in a word such as ``upper`` or ``L`` are assigned to one patient. So are two scans of
    the same jaw, which are detected by their tooth positions.

    Args:
        source: the directory or case list.
        inspect: loads a case, raises `InputError` if it is invalid, and returns the ``facts`` from `AlignJawd`.
        patient_pattern: see `read_cases`.
    """
    # Evaluating a Compose as a boolean reseeds it, so it is wrapped in a function.
    cases = read_cases(source, None, patient_pattern, inspect=lambda case: inspect(case), collect=_collect_jaw_cases)
    _check_assumed_numbering(cases)
    for first_case, second_case in _pair_cases_by_name(cases):
        _merge_patients(cases, first_case, second_case, "have file names of one patient")
    for first, second in _find_duplicate_jaws([case["facts"] for case in cases]) if cases else ():
        _merge_patients(cases, cases[first], cases[second], "are scans of the same jaw")
    return cases


def _check_assumed_numbering(cases: list[dict]) -> None:
    """Reject labels that may be FDI or Universal numbers, unless the other files show that the data set uses FDI."""
    examples = {case["facts"].get("numbering"): case.get("label", case["image"]) for case in reversed(cases)}
    if "assumed" in examples and ("universal" in examples or "fdi" not in examples):
        raise InputError(
            f"{examples['assumed']}: the labels are valid as FDI and as Universal numbers, and neither the crowns' "
            "widths nor the other files decide; set numbering=fdi or numbering=universal"
        )


def _pair_cases_by_name(cases: list[dict]) -> Iterator[tuple[dict, dict]]:
    """Yield cases whose paths differ only in jaw and extension, and unique upper-lower pairs with one first number."""
    first_by_path: dict[Path, dict] = {}
    cases_by_prefix = defaultdict(list)
    for case in cases:
        normalized_path = Path(_JAW_WORD.sub("_", str(case["image"].with_suffix(""))))
        yield first_by_path.setdefault(normalized_path, case), case
        if prefix := re.match(r"\D*\d+", normalized_path.name):
            cases_by_prefix[normalized_path.parent, prefix[0]].append(case)
    for group in cases_by_prefix.values():
        jaws = sorted(case["facts"]["upper"] for case in group)
        if jaws == [False, True] and all(_JAW_WORD.search(case["image"].stem) for case in group):
            yield group[0], group[1]


def _collect_jaw_cases(source: Path) -> list[dict]:
    if not source.is_dir():
        cases = _add_sidecars(collect_cases(source, "file", MESH_EXTENSIONS))
        _check_unused_labels(cases, _find_similar_label_files(cases), set())
        return cases
    cases, teeth3ds_scans = collect_teeth3ds_cases(source)
    scans = [path for path in find_images(source, MESH_EXTENSIONS) if path not in teeth3ds_scans]
    if scans or not cases:
        teeth3ds_labels = {case["label"] for case in cases}
        label_files = [path for path in find_images(source, LABEL_EXTENSIONS) if path not in teeth3ds_labels]
        rows, unpaired = pair_files(source, scans + label_files, "file")
        paired = {row["image"]: row for row in rows}
        other_cases = _add_sidecars(
            case | paired.get(case["image"], {})
            for case in collect_cases(source, None, MESH_EXTENSIONS)
            if case["image"] not in teeth3ds_scans
        )
        unpaired_labels = {path for path, reason in unpaired.items() if reason == NO_IMAGE_REASON}
        _check_unused_labels(other_cases, label_files, unpaired_labels)
        if cases and other_cases:  # either every case has a patient, or none
            patients = guess_patients([case["image"] for case in other_cases])[0]
            other_cases = [case | {"patient": patient} for case, patient in zip(other_cases, patients, strict=True)]
        cases += other_cases
    return apply_official_split(source, cases)


def _add_sidecars(cases: Iterable[dict]) -> list[dict]:
    """Return `cases`, where each one without a ``label`` has the label file with its scan's stem, if there is one."""
    cases = list(cases)
    for case in cases:
        if "image" in case and "label" not in case:
            sidecars = (case["image"].with_suffix(extension) for extension in (*LABEL_EXTENSIONS, ".JSON"))
            case |= next(({"label": path} for path in sidecars if path.is_file()), {})
    return list(map(check_single_label, cases))


def _find_similar_label_files(cases: list[dict]) -> list[Path]:
    """Return the label files beside a listed scan without a ``label`` that have no mesh and start with its name."""
    stems_by_directory = defaultdict(list)
    for case in cases:
        if "image" in case and "label" not in case and case["image"].is_file():
            stems_by_directory[case["image"].parent].append(_normalize_stem(case["image"]))
    similar_files = []
    for directory, stems in stems_by_directory.items():
        files, prefixes = list(visible_files(directory, deep=False)), tuple(stems)
        mesh_stems = {path.stem for path in files if path.suffix.lower() in MESH_EXTENSIONS}
        label_files = (path for path in files if path.suffix.lower() in LABEL_EXTENSIONS)
        similar_files += [
            path for path in label_files if path.stem not in mesh_stems and _normalize_stem(path).startswith(prefixes)
        ]
    return similar_files


def _normalize_stem(path: Path) -> str:
    return re.sub(r"[\W_]", "", path.stem.casefold())


def _check_unused_labels(cases: list[dict], label_files: list[Path], unpaired: set[Path]) -> None:
    """Reject a misplaced label file. Its scan would be read with the labels or colors that it contains itself.

    If every scan has a label file, an unused one is only reported. `unpaired` are the files named like labels.
    """
    scans = {case["image"].stem.casefold(): case["image"] for case in cases if "image" in case and "label" not in case}
    used = {case["label"].with_suffix("") for case in cases if "label" in case}  # in any of its formats
    unused = [path for path in sorted(unpaired.union(label_files)) if path.with_suffix("") not in used]
    misplaced = [
        path
        for path in unused
        if path in unpaired
        or path.stem.casefold() in scans
        or (not path.stem.endswith(_OUTPUT_SUFFIXES) and contains_labels(path))
    ]
    if misplaced and scans:
        similar_stems = get_close_matches(misplaced[0].stem.casefold(), scans, 1, 0)
        raise InputError(
            f"{misplaced[0]}: label file matches no scan, while {scans[similar_stems[0]]} has no label file; "
            "give it its scan's name and directory, or remove it"
        )
    log_skipped_files(dict.fromkeys(sorted(set(misplaced) & set(label_files)), "is a label file without a scan"))


def _find_duplicate_jaws(summaries: Sequence[dict]) -> list[list[int]]:
    centers = np.full((len(summaries), TEETH_PER_JAW, 3), np.nan)
    for row, summary in zip(centers, summaries, strict=True):
        row[summary["slots"] - 1] = summary["centres"]
    first, second = np.triu_indices(TEETH_PER_JAW, 1)
    distances = np.linalg.norm(centers[:, first] - centers[:, second], axis=2)
    is_known, distances = np.isfinite(distances).astype(float), np.nan_to_num(distances)
    pair_counts = is_known @ is_known.T
    squares = distances**2 @ is_known.T + is_known @ distances.T**2 - 2 * distances @ distances.T
    upper = np.array([summary["upper"] for summary in summaries])
    is_comparable = (pair_counts >= MIN_SHARED_TEETH * (MIN_SHARED_TEETH - 1) / 2) & (upper[:, None] == upper)
    return np.argwhere(np.triu(is_comparable & (squares < SAME_JAW_MM**2 * pair_counts), 1)).tolist()


def _merge_patients(cases: list[dict], first_case: dict, second_case: dict, reason: str) -> None:
    kept_patient, merged_patient = sorted((first_case["patient"], second_case["patient"]))
    if kept_patient == merged_patient:
        return
    description = f"{first_case['image']} and {second_case['image'].name} {reason}"
    if first_case.get("split", "train") != second_case.get("split", "train"):
        splits = " and ".join(case.get("split", "train") for case in (first_case, second_case))
        raise InputError(f"{description}, but are in {splits}; a split must not divide a patient")
    logger.info("%s: merging patient %s into %s.", description, merged_patient, kept_patient)
    for case in cases:
        case["patient"] = kept_patient if case["patient"] == merged_patient else case["patient"]
