"""Split paths into the words and numbers that may identify a patient, and drop those that describe the image."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from monai_ext.data.datalist.roles import SPLIT_NAMES, count_shared_parts, is_image_directory, parse_split
from monai_ext.utils.paths import split_extension

MAX_CATEGORY_COUNT = 4  # up to this many distinct names could be classes, sequences or sites rather than patients


def split_words(text: str) -> frozenset[str]:
    """Return the set of the space-separated words in `text`."""
    return frozenset(text.split())


# Sides, jaws, organs, views, sequences, stains, time points and copies: a patient may have images with each of them.
_QUALIFIERS = frozenset(SPLIT_NAMES) | split_words(
    "left right lt rt l r u od os links rechts upper lower jaw maxilla maxillary mandible mandibular oberkiefer "
    "unterkiefer max man mand ok uk brain head neck chest thorax lung heart breast abdomen liver kidney spleen "
    "pancreas colon pelvis prostate spine knee skin eye anterior posterior ap pa lat lateral frontal cc mlo axial "
    "coronal sagittal ax cor sag sax lax ed es flair dwi adc pd swi ct cta cbct mr mri pet us oct he ihc arterial "
    "venous portal delayed native contrast pre post preop postop before after baseline followup follow up raw orig "
    "original copy flip flipped flipud fliplr hflip vflip mirrored rotated augmented resized cropped downsampled nii "
    "gz ome"
)
# Each class has its own numbering in public data sets, as in "benign (1)" and "malignant (1)".
_CLASS_WORDS = split_words("benign malignant normal tumor tumour cancer healthy control positive negative")
# A number after one of these words counts the parts of an image, the batches of a data set, or just files.
SLICE_WORDS = split_words("slice slices slc sl frame frames")
_PART_WORDS = SLICE_WORDS | split_words(
    "tile tiles patch patches crop roi x y z row col level channel ch node lesion nodule"
)
_BATCH_WORDS = split_words(
    "export batch set subset part fold chunk disk disc cd dvd folder upload download delivery release round run phase "
    "site center centre hospital clinic lab institution cohort group scanner device vendor reader rater annotator "
    "visit session ses timepoint tp day week month year view version seq sequence echo cam camera dir directory "
    "drive aug rot rep replicate"
)
_BATCH_NAMES = split_words("alpha beta gamma delta epsilon zeta eta theta iota kappa")
IMAGE_WORDS = split_words("image images img im dsc photo pic scan scans")
_FILE_WORDS = IMAGE_WORDS | SLICE_WORDS | split_words("volume vol slide video clip series study exam sample file data")

_DATE = (
    r"(?<!\d)(?:(?:19|20)\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?(?:[0-2]\d|3[01])|\d\d[-_.]\d\d[-_.](?:19|20)\d\d|"
    r"(?<![A-Za-z])(?:19[89]|20[0-3])\d)(?!\d)"
)
_CHUNK = re.compile(r"[^\W_]+")
_DATE_OR_CHUNK = re.compile(rf"(?P<date>{_DATE})|[^\W_]+")
_RUN = re.compile(r"\d+|[A-Z]+(?=[A-Z][a-z])|[A-Z][^\W\d_A-Z]+|[A-Z]+(?![^\W\d_A-Z])|[^\W\d_A-Z]+")
_NUMBERED_QUALIFIER = re.compile(r"(?i)t[12](?:w|c|ce|gd|n|f)|[234]d|[24]ch|\d\d?x")
_TIME_POINT = re.compile(r"(?i)(?<![^\W_])t(\d+)(?![^\W_])")


class TokenType(Enum):
    """What a token is known to be. A batch is a date, or a name such as ``export1``; a part is a ``slice3``."""

    WORD = "word"
    NUMBER = "number"
    BATCH = "batch"
    PART = "part"


class Token(NamedTuple):
    """A word or number at ``[start:end]`` of the path component `depth`, counted from the file name.

    `value` is independent of letter case and leading zeros. `prefix` is the word before a number.
    """

    type: TokenType
    value: str
    depth: int
    start: int
    end: int
    prefix: str = ""
    digits: str = ""

    @property
    def is_named(self) -> bool:
        """Whether the token is a word, or a number after a word that says more than ``img`` does."""
        return self.type is TokenType.WORD or bool(self.prefix and self.prefix not in _FILE_WORDS)


@dataclass(frozen=True)
class TokenizedPath:
    """The `components` of a path from its stem outwards, and their `tokens` in reading order.

    `words` includes those with a known meaning, which matters for a patient called Max or Day.
    """

    components: tuple[str, ...]
    tokens: tuple[Token, ...]
    words: tuple[Token, ...] = ()

    def __str__(self) -> str:
        return "/".join(reversed(self.components))


def split_paths(images: Sequence[Path]) -> list[tuple[str, ...]]:
    """Return the stem and the directories of each image, from the stem outwards, up to the common directory."""
    parts = [image.parts for image in images]
    root_depth = count_shared_parts({names[:-1] for names in parts})
    stems = [image.name if image.is_dir() else split_extension(image)[0] for image in images]
    return [(stem, *reversed(names[root_depth:-1])) for stem, names in zip(stems, parts, strict=True)]


def tokenize_paths(paths: Sequence[tuple[str, ...]], classes: Sequence[object]) -> list[TokenizedPath]:
    """Tokenize the results of `split_paths`. A directory named like the path's entry in `classes` is ignored."""
    names = {name for components in paths for name in components}
    has_dates = all(re.search(_DATE, "/".join(components)) for components in paths)
    # T1 and T2 are sequences, unless there is a T3.
    has_sequences = all(int(number) < 3 for name in names for number in _TIME_POINT.findall(name))
    codes = _find_random_codes(names)

    @cache
    def tokenize(name: str, depth: int, class_name: str) -> tuple[list[Token], list[Token]]:
        runs = _split_runs(name, depth, has_dates, has_sequences, codes)
        return _classify_runs(runs, class_name), [run for run in runs if run.type is TokenType.WORD]

    rows = []
    for components, label in zip(paths, classes, strict=True):
        class_name = label.casefold() if isinstance(label, str) else ""
        directories = [(name, depth) for depth, name in enumerate(components) if depth and not _is_role(name)][::-1]
        class_directories = [entry for entry in directories if entry[0].casefold() == class_name][:1]
        entries = [entry for entry in directories if entry not in class_directories] + [(components[0], 0)]
        results = [tokenize(name, depth, class_name) for name, depth in entries]
        rows.append(
            ([token for result in results for token in result[0]], [w for result in results for w in result[1]])
        )
    constant_words = set.intersection(*({(word.value, word.depth) for word in words} for _, words in rows))

    def drop_constants(tokens: list[Token]) -> tuple[Token, ...]:
        return tuple(
            token
            for token in tokens
            if token.type is not TokenType.WORD or (token.value, token.depth) not in constant_words
        )

    return [TokenizedPath(components, *map(drop_constants, row)) for components, row in zip(paths, rows, strict=True)]


def drop_tokens(path: TokenizedPath, token_type: TokenType) -> TokenizedPath:
    """Return `path` without its tokens of `token_type`."""
    return replace(path, tokens=tuple(token for token in path.tokens if token.type is not token_type))


@lru_cache(maxsize=1024)
def _is_role(directory_name: str) -> bool:
    return bool(parse_split(directory_name) or (directory_name.isalpha() and is_image_directory(directory_name)))


def _find_random_codes(names: set[str]) -> set[str]:
    """Return IDs such as 01F4JV8X. Unlike those of A01S1 and A02S1, their letters do not recur with other digits."""
    chunks_by_letters = defaultdict(set)
    for chunk in {chunk for name in names for chunk in _CHUNK.findall(name)}:
        chunks_by_letters[re.sub(r"\d", "", chunk)].add(chunk)
    return {
        chunk
        for letters, (chunk, *others) in chunks_by_letters.items()
        if not others
        and len(chunk) >= 6
        and (letters.isupper() or re.fullmatch("[a-f]+", letters))
        and re.search(r"\d\D+\d|^\d+\D{3}", chunk)
    }


def _split_runs(name: str, depth: int, has_dates: bool, has_sequences: bool, codes: set[str]) -> list[Token]:
    runs = []
    for chunk in (_DATE_OR_CHUNK if has_dates else _CHUNK).finditer(name):
        text = chunk[0]
        if chunk.lastgroup == "date":
            runs.append(Token(TokenType.BATCH, re.sub(r"\D", "", text), depth, *chunk.span()))
        elif text in codes:
            runs.append(Token(TokenType.WORD, text.casefold(), depth, *chunk.span()))
        elif not (_NUMBERED_QUALIFIER.fullmatch(text) or (has_sequences and _TIME_POINT.fullmatch(text))):
            for run in _RUN.finditer(name, *chunk.span()):
                if run[0].isdecimal():
                    runs.append(Token(TokenType.NUMBER, str(int(run[0])), depth, *run.span(), digits=run[0]))
                else:
                    runs.append(Token(TokenType.WORD, run[0].casefold(), depth, *run.span()))
    return runs


def _classify_runs(runs: Sequence[Token], class_name: str) -> list[Token]:
    """Drop the words with a known meaning, and let them determine the type of the run that follows."""
    tokens: list[Token] = []
    class_prefix, is_in_part = "", False
    for previous, run, following in zip([None, *runs], runs, [*runs[1:], None], strict=False):
        word = previous.value if previous and previous.type is TokenType.WORD else ""
        is_number = run.type is TokenType.NUMBER
        # Both numbers of tile_12_3 are parts, and one of frame3_0457. Either of slice_040_001 may be the patient.
        is_separated = previous is not None and previous.end < run.start
        is_part = is_number and (word in _PART_WORDS or (is_in_part and not word))
        if word in SLICE_WORDS and is_separated and following and following.type is TokenType.NUMBER:
            is_part = False
        is_in_part = is_part and (not word or is_separated)
        is_code_letter = len(run.value) == 1 and following is not None and following.start == run.end
        if is_part:
            tokens.append(run._replace(type=TokenType.PART))
        elif word in _BATCH_WORDS and (is_number or (len(run.value) == 1 and not is_code_letter)):
            tokens.append(run._replace(type=TokenType.BATCH, value=word + run.value))
        elif is_number:
            prefix = "" if word in _QUALIFIERS and len(word) > 1 else word
            tokens.append(run._replace(value=class_prefix * (prefix not in ("case", "p")) + run.value, prefix=prefix))
            class_prefix = ""
        elif run.value in _BATCH_NAMES:
            tokens.append(run._replace(type=TokenType.BATCH))
        elif run.value in _CLASS_WORDS or run.value == class_name:
            class_prefix = run.value
        elif not _is_known_word(run.value) or (is_code_letter and run.value in _QUALIFIERS):
            tokens.append(run)
    return tokens


def _is_known_word(word: str) -> bool:
    return word in _QUALIFIERS or word in _PART_WORDS or word in _BATCH_WORDS or word in _FILE_WORDS


def build_pattern(path: TokenizedPath, token: Token, with_directories: bool = False) -> str:
    """Return a ``patient_pattern`` that captures `token`, or all of the path up to it, in paths like `path`."""
    component, suffix = path.components[token.depth], "/[^/]+" * token.depth + "$"
    before, text = (_generalize(part) for part in (component[: token.start], component[token.start : token.end]))
    rest = "[^/]*"
    if token.depth and token.end == len(component) and (with_directories or not token.start):
        before, text, rest = "", "[^/]+", ""
    if with_directories:
        directories = "[^/]+/" * (len(path.components) - 1 - token.depth)
        return f"({directories}{before}{text}){rest}{suffix}"
    return f"{'/' * bool(rest)}{before}({text}){rest}{suffix}" if token.depth else f"^{before}({text})"


def _generalize(text: str) -> str:
    """Return a regular expression that matches `text` with any other words and numbers."""

    def generalize_run(match: re.Match[str]) -> str:
        return r"\d+" if match[1] else r"[^\W\d_]+" if match[2] else match[0] if match[0] in "_-" else r"\W"

    return re.sub(r"(\d+)|([^\W\d_]+)|.", generalize_run, text)
