"""The class names of a patch classifier."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from monai_ext.utils.errors import InputError

__all__ = ["find_tumor_classes", "get_patch_classes"]

logger = logging.getLogger(__name__)

CLASSES = ("normal", "tumor")
LESION_CLASSES = ("itc", "micro", "macro")
CLASS_NAMES = {
    **dict.fromkeys(("normal", "negative", "neg", "benign", "healthy", "notumor", "nontumor", "false", "0"), "normal"),
    **dict.fromkeys(("tumor", "tumour", "positive", "pos", "metastasis", "malignant", "cancer", "true", "1"), "tumor"),
    **{size: size for size in LESION_CLASSES},
}
MIN_CLASS_SIZE = 5  # a rarer label is more likely a typing error than a class


def parse_class(name: str, classes: Sequence[str] = CLASSES) -> str | None:
    """Return the class that `name` spells, or None. The default `classes` also have synonyms and lesion sizes."""
    if tuple(classes) == CLASSES:
        return CLASS_NAMES.get(_normalize_label(name))
    return next((known for known in classes if _normalize_label(known) == _normalize_label(name)), None)


def infer_classes(labels: Iterable[str]) -> list[str]:
    """Return the classes of the patch `labels`: normal and tumor, unless a frequent label is neither."""
    spellings: dict[str, str] = {}
    counts = Counter(spellings.setdefault(_normalize_label(label), label) for label in labels)
    names = [name for name, count in counts.items() if count >= MIN_CLASS_SIZE or parse_class(name)]
    if len(names) < 2 or all(map(parse_class, names)):
        return list(CLASSES)
    # The length sorts numeric names by value.
    names.sort(key=lambda name: (parse_class(name) != "normal", len(name) * name.isdigit(), name.casefold()))
    logger.info("Classes: %s.", ", ".join(names))
    return names


def check_classes(classes: Sequence[str]) -> list[str]:
    """Return `classes` as strings. Raise `InputError` unless they are at least two distinct names."""
    names = list(map(str, classes)) if isinstance(classes, list | tuple) else []
    if len(set(map(_normalize_label, names))) < max(len(names), 2):
        raise InputError(f"classes must be a list of at least two distinct names, got {classes!r}")
    return names


def get_patch_classes(cases: Sequence[dict]) -> list[str]:
    """Return the class names of `cases` from `read_metastasis_cases`, in the order of the network's outputs."""
    return list(cases[0].get("classes", CLASSES) if cases else CLASSES)


def find_tumor_classes(classes: Sequence[str], tumor_classes: Sequence[str] | str | None = None) -> list[str]:
    """Return the `classes` that form lesions: `tumor_classes`, or by default those with a name such as tumor."""
    if tumor_classes is None:
        return [name for name in classes if parse_class(name) == "tumor" and not name[:1].isdigit()]
    requested = list(map(str, tumor_classes if isinstance(tumor_classes, list | tuple) else [tumor_classes]))
    names = {parse_class(name, classes) for name in requested}
    if not names < set(classes):
        raise InputError(f"tumor_classes must be some, but not all, of {', '.join(classes)}; got {requested}")
    return [name for name in classes if name in names]


def _normalize_label(name: str) -> str:
    return re.sub(r"\.0$|[\s_]|(?<=.)-(?=.)", "", name.casefold())
