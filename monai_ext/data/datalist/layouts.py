"""Pair images with labels in common directory layouts."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from monai_ext.data.datalist.roles import (
    IMAGE_WORD,
    LABEL_WORD,
    count_shared_parts,
    find_split,
    get_pairing_key,
    is_image_directory,
    is_label_directory,
    parse_split,
)
from monai_ext.data.readers.channel_files import describe_channel_files, group_sequence_files, split_sequence_name
from monai_ext.data.readers.file_types import VOLUME_EXTENSIONS
from monai_ext.utils.errors import InputError
from monai_ext.utils.paths import split_extension

logger = logging.getLogger(__name__)

NO_IMAGE_REASON = "is named like a mask, but has no matching image"
_SEPARATOR = "[ _.-]"
_LABEL_STEM = re.compile(rf"(?i)(?:^|{_SEPARATOR}){LABEL_WORD}$|^{LABEL_WORD}(?:{_SEPARATOR}|(?=\d))")
_LABEL_INFIX = re.compile(rf"(?i)(.+?){_SEPARATOR}({LABEL_WORD})({_SEPARATOR}.+|\d+)")
# "_0000" is nnU-Net's suffix for the first channel.
_IMAGE_STEM = re.compile(rf"(?i)^{IMAGE_WORD}(?:$|[ _-]|(?=\d))|{_SEPARATOR}{IMAGE_WORD}(?=$|[ _-]\d)|_0000$")
_DERIVED_STEM = re.compile(r"(.+)_(pred|prob|superpixels|4d)")
# Names that tell alternative masks of one structure apart. Any other name is a class.
_VERSION_NAME = re.compile(
    r"(?i)[\d\W_]*|(?:.*[\W_])?(?:rater|reader|annotator|observer|expert|radiologist|manual|auto|pred|prediction|"
    r"corrected|edited|revised|old|new|copy|backup|final|original|version|v(?=\d)|r(?=\d))(?:[\W\d_].*)?"
)


@dataclass(eq=False, slots=True)
class _File:
    """An image or mask. A pair has the same `key` and `name`: its directories and stem without their role words."""

    path: Path
    parents: tuple[str, ...]
    key: tuple[str, ...]
    stem: str
    name: str
    is_in_label_directory: bool
    channels: list["_File"] = field(default_factory=list)
    masks: list["_File"] = field(default_factory=list)
    class_name: str | None = None
    is_part: bool = False

    @property
    def is_volume(self) -> bool:
        return split_extension(self.path)[1] in VOLUME_EXTENSIONS or self.path.is_dir()


def read_layout(root: Path, paths: Iterable[Path], labels: str | None) -> tuple[list[dict], list[str]]:
    """Call `pair_files` for a task with one label file per image, and return its cases and a list of warnings."""
    cases, skipped = pair_files(root, paths, labels)
    return list(map(check_single_label, cases)), [f"{path}: {reason}; skipped" for path, reason in skipped.items()]


def pair_files(root: Path, paths: Iterable[Path], labels: str | None) -> tuple[list[dict], dict[Path, str]]:
    """Return the cases among `paths`, the files under `root`, and the reason for each file that is skipped.

    See `read_cases` for `labels`.
    """
    images, masks = _classify_files(root, list(paths))
    skipped = _find_superseded_masks(images, masks)
    masks = [mask for mask in masks if mask.path not in skipped]
    _pair_by_name(images, masks)
    skipped |= _find_derived_images(images)
    images = [image for image in images if image.path not in skipped]
    if masks and labels != "class":
        images = _merge_sequences(images)
        for pair in (_pair_by_name, _pair_by_class_name, _pair_across_directories):
            pair([image for image in images if not image.masks], _list_unpaired(images, masks))
        # Among other pairs, one remaining image and one remaining mask need not belong together.
        labeled_keys = {image.key for image in images if image.masks}
        _pair_by_directory([image for image in images if image.key not in labeled_keys], _list_unpaired(images, masks))
        _pair_parts(images, _list_unpaired(images, masks))
    # Inference merges the channel files itself, according to the model.
    images = [file for image in images for file in (image, *(() if labels and image.masks else image.channels))]
    unpaired = _list_unpaired(images, masks)
    if labels is None and len(unpaired) == len(masks):  # where no image has a mask, "wine label.jpg" is an image
        images += [mask for mask in masks if mask.name and not mask.is_in_label_directory]
        unpaired = [mask for mask in masks if not mask.name or mask.is_in_label_directory]
    elif labels is None:
        example = next(image.masks[0].path for image in images if image.masks)
        logger.info("Treating %d files, such as %s, as masks of other images.", len(masks) - len(unpaired), example)
    has_class_files = any(len(image.masks) > 1 and _has_class_names(image.masks) for image in images)
    cases = [_create_case(image, labels, has_class_files) for image in images]
    return cases, skipped | dict.fromkeys((mask.path for mask in unpaired), NO_IMAGE_REASON)


def check_single_label(case: dict) -> dict:
    """Return `case`, or raise `InputError` if its label consists of several files."""
    if isinstance(label := case.get("label"), list | dict):
        names = ", ".join(path.name for path in (label.values() if isinstance(label, dict) else label))
        raise InputError(f"{case['image']}: expected one label file, got {names}; name the file in a data list")
    return case


def is_named_like_mask(path: Path) -> bool:
    """Return whether the stem or the directory of `path` has a label word."""
    return bool(_LABEL_STEM.search(split_extension(path)[0])) or is_label_directory(path.parent.name)


def _classify_files(root: Path, paths: list[Path]) -> tuple[list[_File], list[_File]]:
    """Return the images and the masks among `paths`."""
    root_depth = len(root.parts)
    directories = [path.parts[root_depth:-1] for path in paths]
    # A directory that contains every file, such as liver_segmentation/, does not contain only masks.
    shared_depth = count_shared_parts(set(directories))

    @cache
    def describe_directory(parents: tuple[str, ...]) -> tuple[tuple[str, ...], bool]:
        return get_pairing_key(parents), any(map(is_label_directory, parents[shared_depth:]))

    images, masks = [], []
    for path, parents in zip(paths, directories, strict=True):
        key, is_in_label_directory = describe_directory(parents)
        stem = path.name if path.is_dir() else split_extension(path)[0]
        if is_in_label_directory or _LABEL_STEM.search(stem):
            masks.append(_File(path, parents, key, stem, _LABEL_STEM.sub("", stem), is_in_label_directory))
        else:
            images.append(_File(path, parents, key, stem, _IMAGE_STEM.sub("", stem), False))
    # The label word may also be inside an image's name, so x_mask_1 is a mask only if x or x_1 exists.
    names = {(image.key, name.casefold()) for image in images for name in (image.stem, image.name)}
    infix_masks = {file for file in (*images, *masks) if _parse_label_infix(file, names)}
    masks += [file for file in images if file in infix_masks]
    return [file for file in images if file not in infix_masks], masks


def _parse_label_infix(file: _File, image_names: set[tuple[tuple[str, ...], str]]) -> bool:
    """Return whether `file` is a mask named like x_mask_1 or x_seg_liver, and if so update its `name`."""

    def is_image(name: str) -> bool:
        return (file.key, name.casefold()) in image_names

    match = _LABEL_INFIX.fullmatch(file.stem)
    if not match or (file.is_in_label_directory and is_image(file.name)):
        return False
    prefix, word, suffix = match.groups()
    if is_image(prefix + suffix):
        file.name = prefix + suffix
    elif is_image(prefix):
        file.is_part = word.lower() == "mask" and suffix.lstrip(" _.-").isdecimal()
        file.name = prefix if file.is_part or suffix.lstrip(" _.-").isdecimal() else prefix + suffix
    else:
        return False
    return True


def _find_superseded_masks(images: Sequence[_File], masks: Sequence[_File]) -> dict[Path, str]:
    """Return unreviewed predictions, and the label maps that Slicer exported from a segmentation."""
    predictions = {(image.parents, f"{image.stem}.seg") for image in images if image.stem.endswith("_pred")}
    segmentations = {mask.path.with_name(mask.stem[:-4]) for mask in masks if mask.stem.lower().endswith(".seg")}
    reasons = {}
    for mask in masks:
        if mask.parents[-2:] == ("labels", "original"):
            reasons[mask.path] = "is a prediction of MONAI Label that was not submitted to labels/final"
        elif (mask.parents, mask.stem) in predictions:
            reasons[mask.path] = "is another format of the prediction next to it"
        elif mask.stem.endswith("-label") and mask.path.with_name(mask.stem.partition("-")[0]) in segmentations:
            reasons[mask.path] = "is exported from the .seg.nrrd file next to it"
    return reasons


def _find_derived_images(images: Sequence[_File]) -> dict[Path, str]:
    """Return the files without a mask that derive from another image. Without that image, x_pred is an input."""
    stems = {name for image in images for name in (image.stem, image.stem.rpartition("_frame")[0])}
    descriptions = {"superpixels": "the superpixel map", "4d": "the time series"}  # of ISIC and ACDC
    reasons = {}
    for image in images:
        if not image.masks and (match := _DERIVED_STEM.fullmatch(image.stem)) and match[1] in stems:
            reasons[image.path] = f"is named like {descriptions.get(match[2], 'a prediction')} of another input"
        elif not image.masks and image.parents[-1:] == ("instances",) and "_instance-" in image.stem:
            reasons[image.path] = "is one rater's mask of an instance in KiTS"
    return reasons


def _list_unpaired(images: Sequence[_File], masks: Sequence[_File]) -> list[_File]:
    paired = {mask for image in images for mask in image.masks}
    return [mask for mask in masks if mask not in paired]


def _merge_sequences(images: list[_File]) -> list[_File]:
    """Represent x_t1 and x_t2 by the first of them, under the name x, unless either has a mask of its own."""
    files = {image.path: image for image in images}
    for paths in group_sequence_files(files):
        if not any(files[path].masks for path in paths):
            files[paths[0]].name = split_sequence_name(paths[0])[0]
            files[paths[0]].channels = [files.pop(path) for path in paths[1:]]
    return list(files.values())


def _pair_by_name(images: Sequence[_File], masks: Sequence[_File]) -> None:
    index = defaultdict(list)
    for mask in masks:
        if not mask.is_part:
            index[mask.key, mask.name.casefold()].append(mask)
    for image in images:
        keys = [(image.key, name.casefold()) for name in (image.stem, image.name)]
        image.masks = next((list(index[key]) for key in keys if key in index), [])


def _pair_by_class_name(images: Sequence[_File], masks: Sequence[_File]) -> None:
    """Pair the image x with masks/x/liver, masks/liver/x or masks/x_liver."""
    owners = {(image.key, name.casefold()): image for image in images for name in (image.name, image.stem) if name}

    def list_candidates(mask: _File) -> Iterator[tuple[tuple[str, ...], str, str]]:
        if mask.is_in_label_directory and mask.key and not is_label_directory(mask.parents[-1]):
            yield mask.key[:-1], mask.key[-1], mask.name
            yield mask.key[:-1], mask.name, mask.parents[-1]
        for separator in reversed(list(re.finditer(rf"{_SEPARATOR}+(?=[^\W\d])", mask.name))):
            yield mask.key, mask.name[: separator.start()], mask.name[separator.end() :]

    for mask in masks:
        for key, name, class_name in list_candidates(mask):
            # x_slice3_mask belongs to a missing image, not to x. Vertebrae and ribs are numbered too.
            is_other_image = re.fullmatch(rf"(?i)(?:slice|frame|tile|patch|{IMAGE_WORD}){_SEPARATOR}?\d+", class_name)
            if (owner := owners.get((key, name.casefold()))) and not is_other_image:
                mask.class_name = class_name
                owner.masks.append(mask)
                break


def _pair_across_directories(images: Sequence[_File], masks: Sequence[_File]) -> None:
    """Pair unique names in unrelated directories, such as ISIC's ``…_Training_Input`` and ``…_GroundTruth``."""
    images_by_name, masks_by_name = defaultdict(list), defaultdict(list)
    for image in images:
        for name in {image.name.casefold(), image.stem.casefold()}:
            images_by_name[name].append(image)
    for mask in masks:
        if mask.is_in_label_directory and mask.name:
            masks_by_name[mask.name.casefold()].append(mask)
    for name, (mask, *other_masks) in masks_by_name.items():
        if len(owners := images_by_name[name]) == 1 and not other_masks and _may_be_one_case(owners[0], mask):
            owners[0].masks = [mask]


def _may_be_one_case(image: _File, mask: _File) -> bool:
    """Return False for p1/images/3.png and p2/masks/3.png: two directories that may name different cases."""
    image_names, mask_names = (
        [name for name in file.key if not parse_split(name) and name not in other.key]
        for file, other in ((image, mask), (mask, image))
    )
    return not (image_names and mask_names)


def _pair_by_directory(images: Sequence[_File], masks: Sequence[_File]) -> None:
    """Pair the only image of a case directory with the masks in it, whatever their names."""
    directories: dict[tuple[str, ...], tuple[list[_File], list[_File]]] = defaultdict(lambda: ([], []))
    for image in images:
        directories[image.key][0].append(image)
    for mask in masks:
        directories[mask.key][1].append(mask)
    name_counts = Counter(image.path.name for image in images)
    for candidates, local_masks in directories.values():
        if not (candidates and local_masks):
            continue
        # A screenshot may lie next to the volume, or a stray file next to the ct.nii.gz that every directory has.
        candidates = [image for image in candidates if image.is_volume == local_masks[0].is_volume] or candidates
        if len(candidates) > 1:
            candidates = [image for image in candidates if name_counts[image.path.name] > len(directories) / 2]
        if len(candidates) == 1 and all(_may_be_mask_of(candidates[0], mask, len(local_masks)) for mask in local_masks):
            candidates[0].masks = local_masks
            for mask in local_masks:
                mask.class_name = "" if mask.stem.lower().endswith(".seg") else mask.name


def _may_be_mask_of(image: _File, mask: _File, mask_count: int) -> bool:
    """Return False if `mask` may belong to a missing image, as slice4_mask does next to slice3."""
    if not mask.name or (mask.stem.lower().endswith(".seg") and mask.stem.lower().startswith("segmentation")):
        return True
    image_numbers, mask_numbers = (re.findall(r"\d+", file.name) for file in (image, mask))
    has_other_number = image_numbers and mask_numbers and not set(mask_numbers) <= set(image_numbers)
    # Case 355 of BraTS 2020 has the mask W39_1998.09.19_Segm.nii.
    is_case_directory = bool(image.key) and not parse_split(image.key[-1])
    return (is_case_directory or not image.name) and (
        (bool(image.channels) and mask_count == 1) or not has_other_number
    )


def _pair_parts(images: Sequence[_File], masks: Sequence[_File]) -> None:
    """Add x_mask_1 and x_mask_2 to the masks of x. In BUSI, they are further lesions."""
    owners = {(image.key, name.casefold()): image for image in images for name in (image.name, image.stem)}
    for mask in masks:
        if mask.is_part and (owner := owners.get((mask.key, mask.name.casefold()))):
            owner.masks.append(mask)


def _has_class_names(masks: Sequence[_File]) -> bool:
    names = {mask.class_name or "" for mask in masks}
    return len(names) == len(masks) and not any(map(_VERSION_NAME.fullmatch, names))


def _create_case(image: _File, labels: str | None, has_class_files: bool) -> dict:
    channels = image.channels if labels and image.masks else []
    case = describe_channel_files([file.path for file in (image, *channels)]) | find_split(image.parents)
    masks = image.masks
    if labels == "class":
        if names := [name for name in image.parents if not parse_split(name) and not is_image_directory(name)]:
            case["label"] = names[0]
    elif masks and has_class_files and _has_class_names(masks):
        case["label"] = {mask.class_name: mask.path for mask in masks}
    elif len(masks) > 1 and all(mask.is_part for mask in masks[1:]):
        case["label"] = [mask.path for mask in masks]
    elif masks:
        case["label"] = masks[0].path
        if len(masks) > 1 and labels:
            case["error"] = f"{image.path}: both {masks[0].path} and {masks[1].path} could be its mask"
    return case
