"""Read Teeth3DS as it is distributed: ``data_part_N/JAW/ID/ID_JAW.obj``, with JSON labels and lists of the split."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from monai_ext.data.datalist.skipped import log_skipped_files
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.paths import visible_files

logger = logging.getLogger(__name__)

SPLIT_DIRECTORY = "Teeth3DS_train_test_split"
LANDMARK_PREFIX = "3DTeethLand"  # the landmark challenge has lists with the same file names
_TEST_LIST = re.compile(r"(?i)testing[_-](upper|lower)\.txt")


def collect_teeth3ds_cases(directory: Path) -> tuple[list[dict], set[Path]]:
    """Return the labeled Teeth3DS scans under `directory`, and the paths of all its Teeth3DS scans, labeled or not.

    Both are empty if no scan has the layout and a label file of Teeth3DS.
    """
    scans = {path for path in visible_files(directory) if _is_teeth3ds_scan(path)}
    labeled = sorted(scan for scan in scans if scan.with_suffix(".json").is_file())
    if not labeled:
        return [], set()
    log_skipped_files(dict.fromkeys(sorted(scans - set(labeled)), "is a Teeth3DS scan without tooth labels"))
    return [{"image": scan, "label": scan.with_suffix(".json"), "patient": scan.parent.name} for scan in labeled], scans


def apply_official_split(directory: Path, cases: list[dict]) -> list[dict]:
    """Move the `cases` that the test lists under `directory` name to the test split, whatever their layout.

    The lists name jaws, so the other jaw of a test patient is skipped rather than trained on.
    """
    test_lists, test_names = _find_test_lists(directory), set()
    for path in test_lists:
        with reading(path, "a list of scans"):
            test_names.update(path.read_text(encoding="utf-8-sig").split())
    for jaw in sorted({case["image"].parent.parent.name for case in cases if _is_teeth3ds_scan(case["image"])}):
        if not any(jaw in path.name.lower() for path in test_lists):
            message = "%s: has no %s/testing_%s.txt, so the official %s test scans may be used for training."
            logger.warning(message, directory, SPLIT_DIRECTORY, jaw, jaw)
    test_patients = {name.rpartition("_")[0] for name in test_names} - {""}
    kept, skipped = [], {}
    for case in cases:
        if case["image"].stem in test_names:
            kept.append(case | {"split": "test"})
        elif case["image"].stem.rpartition("_")[0] in test_patients:
            skipped[case["image"]] = "the patient's other jaw is in the test split"
        else:
            kept.append(case)
    log_skipped_files(skipped)
    return kept


def _find_test_lists(directory: Path) -> list[Path]:
    """Return the test lists in `SPLIT_DIRECTORY`, or else those of the only subdirectory that has any."""
    lists_by_directory = defaultdict(list)
    for path in visible_files(directory):
        if _TEST_LIST.fullmatch(path.name) and not path.parent.name.startswith(LANDMARK_PREFIX):
            lists_by_directory[path.parent].append(path)
    official = [parent for parent in lists_by_directory if parent.name == SPLIT_DIRECTORY]
    if not official and len(lists_by_directory) > 1:
        raise InputError(
            f"{directory}: has test lists in {' and '.join(map(str, lists_by_directory))}; "
            f"rename the directory with the split to use to {SPLIT_DIRECTORY}"
        )
    return [path for parent in official or lists_by_directory for path in lists_by_directory[parent]]


def _is_teeth3ds_scan(path: Path) -> bool:
    jaw = path.parent.parent.name
    return jaw in ("upper", "lower") and path.name == f"{path.parent.name}_{jaw}.obj"
