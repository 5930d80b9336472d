"""Find local paths and patient IDs in text that is about to be published."""

import re
from pathlib import Path
from typing import Any

from monai_ext.bundle.config_tree import iterate_strings
from monai_ext.bundle.location import list_bundles
from monai_ext.bundle.split_record import read_split
from monai_ext.data import split_extension
from monai_ext.data.readers.file_types import LIST_EXTENSIONS, SCAN_EXTENSIONS
from monai_ext.data.readers.slides.lookup import SLIDE_EXTENSIONS

MIN_DIGITS = 5  # a shorter number cannot be distinguished from a size or a score
_PATH = re.compile(
    r"""(?: (?<![^\s"'`(=,;\[{*|]) | (?<=[^\W\d]:) )   # at the start of a word, or after host:
        (?: (?:~\w*|\.\.|\$HOME)? / [^\s/\d]           # POSIX
          | [A-Za-z]: [\\/] | \\\\ \w+ [\w.-]* \\      # a drive, a network share
          | (?:file|smb|nfs|s3|gs)://
        ) [^\s"'`)]*""",
    re.VERBOSE,
)
_DATA_FILE = re.compile(
    r"[^$@%].*(?:{})".format("|".join(map(re.escape, {*LIST_EXTENSIONS, *SCAN_EXTENSIONS, *SLIDE_EXTENSIONS, ".pt"}))),
    re.IGNORECASE,
)


def find_path(text: str) -> str | None:
    """Return the first absolute path in `text`, or None.

    >>> find_path("Dice 0.8 / 0.9 and/or 1/5, see https://monai.io/a/b"), find_path("trained on `~/scans/a`")
    (None, '~/scans/a')
    """
    match = _PATH.search(text)
    return match[0] if match else None


def find_config_path(content: Any) -> str | None:
    """Return the first path in the parsed JSON `content`. A relative path is recognized by its extension."""
    for text in iterate_strings(content):
        if path := text if _DATA_FILE.fullmatch(text) and not text.startswith(("http", ".nii")) else find_path(text):
            return path
    return None


class TrainingIdentifiers:
    """The patient IDs and file names of the cases that `run` was trained and validated on.

    A name is ignored if it is a short number or if it also occurs in the built-in bundles, as ``image`` does.
    """

    def __init__(self, run: Path) -> None:
        split = read_split(run)
        cases = [case for part in ("train", "val", "pretrained") for case in split.get(part, ()) if "file" in case]
        names = {name for case in cases for name in (case["patient"], case["file"], split_extension(case["file"])[0])}
        self.names = {
            _normalize_words(name): name
            for name in names
            if not re.fullmatch(rf"[\W_]*.?|[\d._-]{{,{MIN_DIGITS - 1}}}", name)
        }
        files = [file for root in list_bundles().values() for file in root.glob("configs/**/*.json")]
        files += [Path(__file__).with_name("templates") / "card.md"]
        self._builtin_words = _normalize_words(" ".join(file.read_text(encoding="utf-8") for file in files))

    def find_name(self, text: str) -> str | None:
        """Return a name that occurs in `text` as whole words, ignoring case, or None."""
        words = _normalize_words(re.sub(r"(?<![\w.-])\d+\.\d+(?![\w-])", " ", text))  # ignore the digits of scores
        word_set = set(words.split())
        candidates = (key for key in self.names if word_set.issuperset(key.split()))
        return next((self.names[key] for key in candidates if key in words and key not in self._builtin_words), None)


def _normalize_words(text: str) -> str:
    """Return the case-folded words of `text` between spaces. Quotes, table bars and newlines remain as separators."""
    return " " + " ".join(re.findall(r'[^\W_]+|["|\n]', text.casefold())) + " "
