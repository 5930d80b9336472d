"""Decide which images without a label are stray files, and which indicate labels that are missing or misnamed."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from monai_ext.data.datalist.layouts import is_named_like_mask
from monai_ext.data.datalist.roles import get_pairing_key, is_image_directory
from monai_ext.data.readers.file_types import SCAN_EXTENSIONS
from monai_ext.data.readers.images import IMAGE_EXTENSIONS, TIFF_EXTENSIONS
from monai_ext.data.readers.scans import is_volume_file
from monai_ext.utils.paths import split_extension, visible_files

MAX_STRAY_FRACTION = 0.1
MAX_DISSIMILAR_STRAY_COUNT = 3  # regardless of the fraction


def mark_pairing_errors(root: Path, cases: Sequence[dict], unpaired_masks: Sequence[Path]) -> None:
    """Set the ``error`` of each unlabeled image under `root` whose mask may exist, so that it is not skipped as stray.

    That mask may be one of `unpaired_masks`, have an unsupported format, or have been taken for another image.
    """
    labeled, unlabeled = _partition_cases(cases)
    if not labeled or not unlabeled:
        return
    screenshots = _find_screenshots(labeled, unlabeled)
    unlabeled = [case for case in unlabeled if case["image"] not in screenshots]
    labeled_splits = {case.get("split") for case in labeled}
    signatures, directories = set(map(_get_signature, labeled)), {case["image"].parent for case in labeled}
    unsupported = [
        path
        for path in (visible_files(root) if unlabeled else ())
        if split_extension(path)[1] not in SCAN_EXTENSIONS and is_named_like_mask(path.relative_to(root))
    ]
    files_by_prefix = defaultdict(list)
    for path in (*unpaired_masks, *unsupported, *(case["image"] for case in unlabeled)):
        stem, key = _get_stem(path), get_pairing_key(path.parent.parts)
        # x_roi may be the mask of x, but x_2 is another image.
        for end in (0, len(stem), *(match.start() for match in re.finditer(r"[ _.-]+[^\W\d_]", stem))):
            files_by_prefix[key, stem[:end]].append(path)
    name_counts = Counter(case["image"].name for case in labeled)
    for case in unlabeled:
        image, key = case["image"], get_pairing_key(case["image"].parent.parts)
        is_in_case_directory = name_counts[image.name] > len(labeled) / 2 and "channel_paths" not in labeled[0]
        candidates = files_by_prefix[key, "" if is_in_case_directory else _get_stem(image)]
        if case.get("split") not in labeled_splits:  # a split without labels, unless they are misnamed
            candidates = [path for path in unpaired_masks if get_pairing_key(path.parent.parts) == key]
        elif _get_signature(case) in signatures or image.parent in directories:
            candidates = [*candidates, *unpaired_masks[:1]]
        if mask := next((path for path in candidates if path != image), None):
            case["error"] = (
                f"{image}: has no label, and {mask} pairs with no image. If that is its mask, rename or convert it "
                "like the other masks; otherwise remove one of the two"
            )


def find_stray_images(cases: Sequence[dict]) -> dict[Path, str]:
    """Return the reason to skip each unlabeled image among the `cases` of a directory. The others are errors.

    Many unlabeled images may be negative cases, which training must not lose.
    """
    labeled, unlabeled = _partition_cases(cases)
    if not labeled or not unlabeled:
        return {}
    if any(case["label"].parts[-3:-1] == ("labels", "final") for case in labeled if isinstance(case["label"], Path)):
        return {case["image"]: "has no label in labels/final yet" for case in unlabeled}  # MONAI Label
    unlabeled_splits = {"val", "test"} - {case.get("split") for case in labeled}
    reasons = dict.fromkeys(_find_screenshots(labeled, unlabeled), "is a 2D image without a label among volumes") | {
        case["image"]: f"is in the {case['split']} split, which has no labels"
        for case in unlabeled
        if case.get("split") in unlabeled_splits
    }
    remaining = [case for case in unlabeled if case["image"] not in reasons and case.get("split") != "test"]
    signatures, max_count = set(map(_get_signature, labeled)), max(1, MAX_STRAY_FRACTION * len(labeled))
    similar_count = sum(_get_signature(case) in signatures for case in remaining)
    is_few = len(remaining) < len(labeled) and len(remaining) <= max_count + MAX_DISSIMILAR_STRAY_COUNT
    if is_few and similar_count <= max_count:
        reasons |= {case["image"]: "has no label" for case in remaining}
    return reasons


def _partition_cases(cases: Sequence[dict]) -> tuple[list[dict], list[dict]]:
    """Return the labeled and the unlabeled `cases` that have no error."""
    valid_cases = [case for case in cases if "error" not in case]
    return [case for case in valid_cases if "label" in case], [case for case in valid_cases if "label" not in case]


def _find_screenshots(labeled: Sequence[dict], unlabeled: Sequence[dict]) -> set[Path]:
    """Return the unlabeled 2D images if all labeled ones are volumes. Slicer saves a screenshot with each scene."""
    if not all(is_volume_file(case["image"]) for case in labeled):
        return set()
    extensions = set(IMAGE_EXTENSIONS).difference(TIFF_EXTENSIONS)
    return {case["image"] for case in unlabeled if split_extension(case["image"])[1] in extensions}


def _get_stem(path: Path) -> str:
    return (path.name if path.is_dir() else split_extension(path)[0]).casefold()


def _get_signature(case: dict) -> tuple:
    image = case["image"]
    return "" if image.is_dir() else split_extension(image)[1], len(image.parts), is_image_directory(image.parent.name)
