"""Interpret the class names of annotations."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from difflib import SequenceMatcher
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.utils.errors import InputError
from monai_ext.utils.paths import normalize_name

MIN_MISSPELLING_SIMILARITY = 0.8


class Role(Enum):
    """What a class name means for the tumor region."""

    TUMOR = auto()
    NORMAL = auto()
    EXCLUSION = auto()
    CONTAINER = auto()  # surrounds other annotations, and says nothing about the tissue
    UNNAMED = auto()
    UNKNOWN = auto()


# "_0" to "_2" are Camelyon16's groups. ASAP writes "None" for an annotation without a group.
_ROLE_PATTERNS = {
    Role.TUMOR: r"(tumor|metastas[ie]s|positive|cancer|itc|(micro|macro)(metastas[ie]s)?)(area|region|tissue)?|0|1",
    Role.NORMAL: r"(normal|negative|benign|healthy|non?tumor)(area|region|tissue)?",
    Role.EXCLUSION: r"(exclusion|excluded?|ignore)(area|region)?|2",
    Role.CONTAINER: r"(lymph)?nodes?|ln|tissue|section|specimen|region|roi",
    Role.UNNAMED: r"none|unclassified|",
}
# The names that viewers and their tools give to a new object.
_DEFAULT_NAME = re.compile(r"(annotation|layer|region|roi|area|polygon|rectangle|ellipse|circle|brush|wand|spline)?\d*")
_COMMON_TISSUES = ("stroma", "necrosis", "immunecells", "lymphocytes", "fat", "adipose", "other", "background")


class Annotation(NamedTuple):
    """A Shapely `shape`, its class, and the `names` that ``tumor_groups`` may select, the most specific first."""

    shape: Any
    class_name: str
    names: tuple[str, ...] = ()
    is_detection: bool = False


@lru_cache(maxsize=1024)
def get_role(name: str) -> Role:
    """Return the role of the class `name`."""
    key = _normalize_class(name)
    return next((role for role, pattern in _ROLE_PATTERNS.items() if re.fullmatch(pattern, key)), Role.UNKNOWN)


def derive_class(object_name: str) -> str:
    """Return the class in the name of a single object: ``Tumor`` for ``Tumor 2``, and none for ``Annotation 2``."""
    if _DEFAULT_NAME.fullmatch(normalize_name(object_name)):
        return ""
    unnumbered = re.sub(r"[\s_#-]*\d+$", "", object_name.strip())
    return object_name if get_role(unnumbered) is Role.UNKNOWN else unnumbered


def select_class(names: Iterable[str]) -> str:
    """Return the first of `names` that has a known role, or else the first that is not empty."""
    candidates = [name for name in names if get_role(name) is not Role.UNNAMED]
    known = (name for name in candidates if get_role(name) not in (Role.UNKNOWN, Role.CONTAINER))
    return next(known, candidates[0] if candidates else "")


def find_default_tumors(path: Path, annotations: Sequence[Annotation]) -> list[bool]:
    """Return whether each annotation is tumor by its class name. Raise `InputError` if that is ambiguous."""
    import shapely

    roles = [get_role(annotation.class_name) for annotation in annotations]
    names, shapes = defaultdict(list), defaultdict(list)
    for annotation, role in zip(annotations, roles, strict=True):
        names[role].append(annotation.class_name)
        shapes[role].append(annotation.shape)
    if names[Role.UNKNOWN]:
        raise InputError(
            f"{path}: unknown annotation class {_format_names(names[Role.UNKNOWN])}; "
            "list the tumor classes, as in --set tumor_groups='[\"Tumor\"]'"
        )
    if not names[Role.TUMOR]:
        return [role is Role.UNNAMED for role in roles]
    # An unnamed polygon around a tumor is a region of interest, and one within it is an island. Others are ambiguous.
    tumors = shapely.STRtree(shapely.polygons(shapely.get_exterior_ring(shapely.get_parts(shapes[Role.TUMOR]))))
    is_tumor = [
        role is Role.TUMOR or (role is Role.UNNAMED and len(tumors.query(annotation.shape, "covered_by")) > 0)
        for annotation, role in zip(annotations, roles, strict=True)
    ]
    if not all(
        any(len(tumors.query(shape, test)) for test in ("covers", "covered_by")) for shape in shapes[Role.UNNAMED]
    ):
        name = names[Role.TUMOR][0]
        raise InputError(
            f"{path}: has polygons without a class beside those of {name!r}; "
            f'set tumor_groups=\'["{name}"]\', or \'["{name}", "None"]\' if they are tumor too'
        )
    return is_tumor


def is_in_groups(annotation: Annotation, groups: Collection[str]) -> bool:
    """Return whether `groups` select `annotation`. An exclusion is not selected by its parent group."""
    requested = set(map(_normalize_class, groups))
    if get_role(annotation.class_name) is Role.UNNAMED and any(get_role(name) is Role.UNNAMED for name in groups):
        return True
    for name in filter(None, (*annotation.names, annotation.class_name)):
        if _normalize_class(name) in requested:
            return True
        if get_role(name) in (Role.NORMAL, Role.EXCLUSION):
            break
    return False


def check_groups(path: Path, annotations: Sequence[Annotation], groups: Collection[str]) -> None:
    """Raise `InputError` if `groups` appear to miss the tumor class of a file. A tumor-free file is valid."""
    unselected = [annotation.class_name for annotation in annotations if not is_in_groups(annotation, groups)]
    candidates = {
        name
        for name in set(unselected)
        if get_role(name) in (Role.TUMOR, Role.UNKNOWN, Role.UNNAMED) and _normalize_class(name) not in _COMMON_TISSUES
    }
    if candidates and len(unselected) == len(annotations):
        raise InputError(
            f"{path}: tumor_groups={list(groups)} matches none of its classes {_format_names(unselected)}; "
            "correct tumor_groups, or label the slide 'normal' if it has no tumor"
        )
    for group in (group for group in groups if get_role(group) is Role.UNKNOWN):
        similar = [name for name in candidates if _is_misspelling(_normalize_class(group), _normalize_class(name))]
        if similar and not any(is_in_groups(annotation, [group]) for annotation in annotations):
            raise InputError(f"{path}: tumor_groups has {group!r}, but the class is spelled {_format_names(similar)}")


def _is_misspelling(first: str, second: str) -> bool:
    has_same_digits = re.findall(r"\d", first) == re.findall(r"\d", second)  # "Gleason 3" and "Gleason 4" differ
    is_similar = SequenceMatcher(None, first, second).ratio() >= MIN_MISSPELLING_SIMILARITY
    return has_same_digits and is_similar and abs(len(first) - len(second)) <= 2


def _normalize_class(name: str) -> str:
    return normalize_name(name).replace("tumour", "tumor")


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(repr(name or "None") for name in sorted(set(names))[:20])
