"""Recognize the role of a directory or file from its name: images, masks or a split."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "va"), "val"),
    **dict.fromkeys(("test", "testing", "ts"), "test"),
}
LABEL_WORD = r"(?:mask|label|labelmap|seg|segm|segmentation|gt|annotation|ground[ _-]?truth)s?"
IMAGE_WORD = r"(?:image|img|imaging|volume)"
_SPLIT_SUFFIX = rf"[ _-]?(?P<split>{'|'.join(SPLIT_NAMES)})?(?:[ _-][vx]\d)?"
# "Dataset_BUSI_with_GT" contains the images too.
_LABEL_DIRECTORY = re.compile(rf"(?:.*(?<!with)[ _-])?{LABEL_WORD}{_SPLIT_SUFFIX}", re.IGNORECASE)
_IMAGE_DIRECTORY = re.compile(rf"(?:.*[ _-])?(?:image|img|scan|volume)s?{_SPLIT_SUFFIX}", re.IGNORECASE)
# "test_set", "ISIC Training Data", "ISIC2018_Task1-2_Test_Input", "ISIC-2017_Test_v2_Data", "DUTS-TE"
_SPLIT_DIRECTORY = re.compile(
    r"(?i:(?:.*[ _-])?(train|training|val|valid|validation|test|testing)(?:[ _-]v\d)?[ _-]?"
    r"(?:set|data|dataset|split|input)?(?:[ _-]x\d)?)|.*-(TR|TE)"
)


def is_label_directory(name: str) -> bool:
    """Return whether a directory `name` says that its files are masks, as ``masks`` and ``labelsTr`` do."""
    return bool(_LABEL_DIRECTORY.fullmatch(name))


def is_image_directory(name: str) -> bool:
    """Return whether a directory `name` says that its files are images, as ``images`` and ``imagesTr`` do."""
    return bool(_IMAGE_DIRECTORY.fullmatch(name))


@lru_cache(maxsize=1024)
def parse_split(directory_name: str) -> str | None:
    """Return ``train``, ``val`` or ``test`` if `directory_name` names a split, and otherwise None."""
    role_match = _LABEL_DIRECTORY.fullmatch(directory_name) or _IMAGE_DIRECTORY.fullmatch(directory_name)
    if not role_match:
        split_match = _SPLIT_DIRECTORY.fullmatch(directory_name)
        return SPLIT_NAMES.get(
            (split_match[1] or split_match[2].replace("TE", "test") if split_match else directory_name).lower()
        )
    word = (role_match["split"] or re.split("[ _-]", directory_name)[0]).lower()
    return None if word == "tr" else SPLIT_NAMES.get(word)  # imagesTr contains the validation patients too


def find_split(directory_names: Iterable[str]) -> dict[str, str]:
    """Return the ``split`` entry of a case in the nested `directory_names`, or no entry if none names a split."""
    return next(({"split": split} for split in map(parse_split, directory_names) if split), {})


def count_shared_parts(paths: Iterable[tuple[str, ...]]) -> int:
    """Return the number of leading components that all `paths` have in common."""
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False)))


def get_pairing_key(parents: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `parents` that an image and its mask have in common: all except ``images``, ``masks``, etc."""
    names = (parse_split(name) if is_label_directory(name) or is_image_directory(name) else name for name in parents)
    return tuple(name.casefold() for name in names if name)
