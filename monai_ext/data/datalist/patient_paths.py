"""Infer the patient of each image from its path. In doubt, merge patients or ask: only dividing one leaks data."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from monai_ext.data.datalist.path_numbers import (
    MIN_RECORD_NUMBER_DIGITS,
    are_record_numbers,
    find_shared_values,
    have_gaps,
    list_varying_columns,
    restore_record_numbers,
)
from monai_ext.data.datalist.path_tokens import (
    IMAGE_WORDS,
    MAX_CATEGORY_COUNT,
    SLICE_WORDS,
    Token,
    TokenizedPath,
    TokenType,
    build_pattern,
    drop_tokens,
    split_paths,
    tokenize_paths,
)
from monai_ext.utils.errors import InputError
from monai_ext.utils.paths import unique_stems

_WORD_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_EXPLICIT_ID = re.compile(
    _WORD_START + r"(?i:(?:patient|pat|pt|subject|subj|sub|participant|proband|donor|mrn|pid|animal|mouse)"
    r"(?:[ _-]?(?:id|no|nr))?[ _#-]?(?P<number>\d+)"
    r"|sub-[a-z]+\d+[a-z\d]*"  # BIDS
    r"|TCGA[-_][a-z\d]{2}[-_][a-z\d]{4}"
    r"|brats1[789]_[a-z\d]+_[a-z\d]+|brats\d*[_-](?:[a-z]+[_-])?\d+"
    r"|ILSVRC\d{4}_[a-z]+_\d+|n\d{8}_\d+|sun_[a-z]{16}|(?<!\w)20[01]\d_00\d{4}$)"  # photographs of DUTS and VOC
)
_CASE_WORDS = ("case", "p", "id")  # usually a patient, but smith_p1 may be a page or a position
_MATCHED_TISSUE = re.compile(r"(tumou?r|normal)(\d+)")
_HIPPOCAMPUS_STEM = re.compile(r"hippocampus_(?!000)(\d{3})(?:_0000)?")

Tokens = list[Token | None]


class AmbiguousPatientError(InputError):
    """The paths can be grouped into patients in more than one way."""


class _Ambiguity(Exception):
    """Either of two `tokens` of `path` may be the patient."""

    def __init__(self, path: TokenizedPath, *tokens: Token) -> None:
        self.path, self.tokens = path, tokens


def find_explicit_ids(images: Sequence[Path]) -> list[str | None]:
    """Return the normalized ID of each image whose path has one such as ``pat01``, else None."""
    return [match[0] if match else None for match in _match_explicit_ids(split_paths(images))]


def _match_explicit_ids(paths: Sequence[tuple[str, ...]]) -> list[tuple[str, str] | None]:
    matches = [_EXPLICIT_ID.search("/".join(reversed(components))) for components in paths]
    return [
        match and (str(int(match["number"])) if match["number"] else match[0].lower().replace("_", "-"), match[0])
        for match in matches
    ]


def infer_patients(
    images: Sequence[Path], classes: Sequence[object], splits: Sequence[str] = ()
) -> tuple[list[str], str]:
    """Return a patient ID for each of `images`, and the name of their source. See `guess_patients`."""
    components = split_paths(images)
    explicit_ids = _match_explicit_ids(components)
    paths = {index: TokenizedPath(names, ()) for index, names in enumerate(components)}
    tokens = {index: _locate_id(paths[index], *match) for index, match in enumerate(explicit_ids) if match}
    keys: dict[int, Hashable] = {index: token.value for index, token in tokens.items()}
    if indices := [index for index in paths if index not in tokens]:
        remaining = tokenize_paths([components[index] for index in indices], [classes[index] for index in indices])
        try:
            selected, groups = _group_paths(remaining)
        except _Ambiguity as ambiguity:
            root = os.path.commonpath([image.parent for image in images])
            raise AmbiguousPatientError(_describe_ambiguity(root, ambiguity)) from None
        tokens |= dict(zip(indices, selected, strict=True))
        keys |= dict(zip(indices, groups, strict=True))
    ordered_tokens, ordered_keys = [tokens[index] for index in paths], [keys[index] for index in paths]
    if all(hippocampi := [_HIPPOCAMPUS_STEM.fullmatch(names[0]) for names in components]):
        # Task04 of the Decathlon numbers the two sides of a patient consecutively.
        patients = [f"hippocampus_{(int(match[1]) + 1) // 2 * 2 - 1:03}" for match in hippocampi if match]
    elif len(set(ordered_keys)) == len(images) and not any(token.depth for token in tokens.values()):
        return unique_stems(images), "the file names, treating each image as one patient"
    else:
        patients = _name_groups(list(paths.values()), ordered_tokens, ordered_keys)
    if splits:
        _check_splits(images, list(paths.values()), ordered_tokens, patients, splits)
    return patients, "the directory names" if tokens[0].depth else "the file names"


def merge_groups(*groupings: Sequence[Hashable | None]) -> list[int]:
    """Return, for each item, the first item connected to it through equal keys of any grouping. None is no key."""
    parents = list(range(len(groupings[0])))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for keys in groupings:
        first_indices: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            if key is not None:
                first_root, last_root = sorted((find_root(first_indices.setdefault(key, index)), find_root(index)))
                parents[last_root] = first_root
    return [find_root(index) for index in range(len(parents))]


def _locate_id(path: TokenizedPath, value: str, text: str) -> Token:
    depth = max(depth for depth, name in enumerate(path.components) if text in name)
    start = path.components[depth].index(text)
    return Token(TokenType.WORD, value, depth, start, start + len(text))


def _group_paths(paths: list[TokenizedPath]) -> tuple[list[Token], list[str]]:
    """Return the token that identifies each path's patient, and the key of its group."""
    paths = restore_record_numbers(paths)
    identifying_paths = [drop_tokens(path, TokenType.PART) for path in paths]
    selected = _select_tokens(identifying_paths)
    if not any(selected):  # nothing but counters, as in patch0001 or tile3_flipped
        columns = list_varying_columns(paths) or [selected]
        selected, last = columns[0], columns[-1]
        # In patch_3_3_007, the number that is formatted differently may be the patient.
        if _is_padded(last) and not _is_padded(selected) and (shared := find_shared_values(selected, last)):
            raise _Ambiguity(paths[shared[0]], selected[shared[0]], last[shared[0]])  # type: ignore[arg-type]
        tokens = [token or _get_stem_token(path) for path, token in zip(paths, selected, strict=True)]
        return tokens, [token.value for token in tokens]
    tokens = [
        token or (path.words[0] if path.words else _get_stem_token(path))
        for path, token in zip(paths, _restore_names(paths, selected), strict=True)
    ]
    return tokens, _merge_matched_tissue(_merge_by_later_tokens(identifying_paths, tokens))


def _merge_matched_tissue(keys: list[str]) -> list[str]:
    """Merge tumor_01 with normal_01 if both classes have exactly the same numbers, as matched samples do."""
    matches, numbers = list(map(_MATCHED_TISSUE.fullmatch, keys)), defaultdict(set)
    for match in filter(None, matches):
        numbers[match[1]].add(match[2])
    if (
        len(numbers) < 2
        or len(set(map(frozenset, numbers.values()))) > 1
        or sum(map(len, numbers.values())) <= MAX_CATEGORY_COUNT
    ):
        return keys
    return [match[2] if match else key for match, key in zip(matches, keys, strict=True)]


def _restore_names(paths: Sequence[TokenizedPath], selected: Tokens) -> Tokens:
    """Where most patients are words at one position, select the word there even if it is known, as Max and Day are."""

    def get_position(path: TokenizedPath, token: Token) -> tuple[int, int]:
        return token.depth, len(re.findall(r"[\W_]+", path.components[token.depth][: token.start]))

    names = [
        (get_position(path, token), token.value)
        for path, token in zip(paths, selected, strict=True)
        if token and token.type is TokenType.WORD
    ]
    position, count = max(Counter(position for position, _ in names).items(), key=itemgetter(1), default=(None, 0))
    if 2 * count <= len(paths):
        return selected
    known_names = {value for name_position, value in names if name_position == position}
    return [
        token
        if token and token.value in known_names
        else next((word for word in path.words if get_position(path, word) == position), token)
        for path, token in zip(paths, selected, strict=True)
    ]


def _select_tokens(paths: Sequence[TokenizedPath]) -> Tokens:
    """Return the first token that varies between `paths` and is no category, or None for a path that has none."""
    heads = [path.tokens[0] if path.tokens else None for path in paths]
    if not any(heads):
        return heads
    if all(heads) and _count_values(heads) == 1:
        return _select_tokens([replace(path, tokens=path.tokens[1:]) for path in paths])
    batches, words = (
        [head if head and head.type is token_type else None for head in heads]
        for token_type in (TokenType.BATCH, TokenType.WORD)
    )
    if not any(batches) and not 0 < _count_values(words) <= MAX_CATEGORY_COUNT:
        return heads
    outer = batches if any(batches) else words
    inner = _select_tokens(
        [replace(path, tokens=path.tokens[1:]) if token else path for path, token in zip(paths, outer, strict=True)]
    )
    if not any(inner):
        return heads
    shared = find_shared_values(outer, inner)
    patients = (
        _find_patient_batches(outer, inner, shared)
        if any(batches)
        else _find_patient_words(paths, outer, inner, shared)
    )
    if patients is None:
        index = shared[0] if shared else next(index for index, token in enumerate(inner) if token)
        raise _Ambiguity(paths[index], outer[index], inner[index])  # type: ignore[arg-type]
    return [name if name and name.value in patients else token for name, token in zip(outer, inner, strict=True)]


def _find_patient_batches(batches: Tokens, inner: Tokens, shared: Sequence[int]) -> set[str] | None:
    """Return the values of `batches` that are patients, such as IDs that look like years, or None if it is unclear."""
    has_few_batches = _count_values(batches) <= MAX_CATEGORY_COUNT
    if all(token.is_named or token.depth or len(token.value) >= MIN_RECORD_NUMBER_DIGITS for token in inner if token):
        return set() if not shared or has_few_batches or _count_values(inner) > MAX_CATEGORY_COUNT else None
    return None if shared else set() if has_few_batches else set(_get_values(batches))


def _find_patient_words(
    paths: Sequence[TokenizedPath], words: Tokens, inner: Tokens, shared: Sequence[int]
) -> set[str] | None:
    """Return which of a few distinct `words` are patients rather than categories, or None if it is unclear."""
    pairs = [(word, token) for word, token in zip(words, inner, strict=True) if word]
    counts = Counter(_get_values(words))
    patients = {word.value for word, token in pairs if not token}  # as ann is, with ann.png next to ann_2.png
    is_case = all(token.prefix in _CASE_WORDS for token in inner if token)
    is_code = all(token and len(word.value) < 3 and word.end == token.start for word, token in pairs)  # A01 and B01
    if is_case or is_code or patients == set(counts):
        return patients
    # Unrelated naming schemes share numbers by chance.
    forms = {(word.value, len(path.tokens)) for path, word in zip(paths, words, strict=True) if word}
    if len({length for _, length in forms}) == len(forms) == len(counts):
        return patients
    shared_counts = Counter(_get_values([words[index] for index in shared]))
    is_sparse = all(2 * count < counts[value] for value, count in shared_counts.items())
    # ann/IMG_1, ann/IMG_2, bob/IMG_3 and bob/IMG_4
    has_file_numbers = all(words) and min(counts.values()) > 1 and not any(token and token.is_named for token in inner)
    return patients if is_sparse and not has_file_numbers else None


def _merge_by_later_tokens(paths: Sequence[TokenizedPath], selected: list[Token]) -> list[str]:
    """Return group keys that also keep together the paths with a later token that may be the patient, as in 1_ann."""
    columns: dict[tuple, Tokens] = defaultdict(lambda: [None] * len(paths))
    for index, (path, first) in enumerate(zip(paths, selected, strict=True)):
        occurrences: Counter = Counter()
        for token in path.tokens:
            is_letter = token.type is TokenType.WORD and len(token.value) == 1
            if _precedes(first, token) and token.type is not TokenType.BATCH and not is_letter:
                role = token.type, token.type is TokenType.NUMBER and token.is_named, token.prefix in _CASE_WORDS
                occurrences[role] += 1
                columns[role, occurrences[role]][index] = token
    keys = [token.value for token in selected]
    for column in columns.values():
        if (shared := find_shared_values(selected, column)) and _may_be_patient(selected, column, shared[0]):
            later = column[shared[0]]
            assert later is not None
            if later.prefix in _CASE_WORDS and all(column) and _count_values(selected) <= MAX_CATEGORY_COUNT:
                selected[:] = column  # type: ignore[assignment]
                return _get_values(column)
            roots = merge_groups(keys, [token and token.value for token in column])
            if len(set(roots)) <= MAX_CATEGORY_COUNT:
                raise _Ambiguity(paths[shared[0]], selected[shared[0]], later)
            keys = [keys[root] for root in roots]
    return keys


def _may_be_patient(selected: Sequence[Token], column: Tokens, example_index: int) -> bool:
    """Return whether the tokens in `column`, which follow the `selected` ones, may be IDs rather than attributes."""
    first, later = selected[example_index], column[example_index]
    assert later is not None
    first_count, later_count = _count_values(selected), _count_values(column)
    if later_count <= min(first_count, MAX_CATEGORY_COUNT) or first.prefix in _CASE_WORDS:
        return False
    if later.type is TokenType.WORD or later.prefix in _CASE_WORDS or first.prefix in SLICE_WORDS:
        return True
    if are_record_numbers(selected, column):
        return True
    pairs = {(token.value, other.value) for token, other in zip(selected, column, strict=True) if other}
    # IDs are usually zero-padded or long, and a counter has the same values for most patients.
    is_first_short = all(0 < len(token.digits) < 3 and token.digits == token.value for token in selected)
    is_first_counter = is_first_short and (first.is_named or first.prefix in IMAGE_WORDS or not first.depth)
    if later.is_named:
        is_sparse = 2 * max(Counter(value for _, value in pairs).values()) <= first_count < later_count
        is_padded = later.digits != later.value and not (first.digits and first.is_named)
        is_first_bare = not (first.is_named or first.depth)
        # 012_AB26 may be a running number and an ID, but 012_missing_26 is not.
        is_first_bare &= all(len(token.prefix) <= 3 or len(token.digits) > 2 for token in column if token)
        return is_sparse or is_padded or is_first_counter or is_first_bare
    # oslo/07 is a site and a patient if the numbers do not count the files of each directory.
    if first.type is TokenType.WORD and first_count < later_count and (later.depth or have_gaps(selected, column)):
        return True
    numbers, is_padded = [token.digits for token in column if token], _is_padded(column)
    if len(pairs) == first_count and (is_padded or len(later.digits) >= 3):  # a running number precedes the ID
        return True
    if first.prefix in IMAGE_WORDS and is_first_short and (is_padded or min(map(int, numbers)) > later_count):
        return True
    if is_padded and first.is_named and not first.depth and all(token.digits == token.value for token in selected):
        return True  # b800_001
    return is_first_counter and first_count <= MAX_CATEGORY_COUNT < later_count


def _is_padded(tokens: Tokens) -> bool:
    return any(token and token.digits.startswith("0") and len(token.digits) > 1 for token in tokens)


def _get_values(tokens: Sequence[Token | None]) -> list[str]:
    return [token.value for token in tokens if token]


def _count_values(tokens: Sequence[Token | None]) -> int:
    return len(set(_get_values(tokens)))


def _precedes(first: Token, second: Token) -> bool:
    return (-first.depth, first.start) < (-second.depth, second.start)


def _get_stem_token(path: TokenizedPath) -> Token:
    return Token(TokenType.WORD, path.components[0].casefold(), 0, 0, len(path.components[0]))


def _name_groups(paths: Sequence[TokenizedPath], tokens: Sequence[Token], keys: Sequence[Hashable]) -> list[str]:
    """Name each group by the longest text that its members share: the directory, the name up to the token, or less."""
    spellings = defaultdict(list)
    for path, token, key in zip(paths, tokens, keys, strict=True):
        name = path.components[token.depth]
        start = name.casefold().rfind(token.prefix, 0, token.start) if token.prefix else token.start
        spellings[key].append((name if token.depth else name[: token.end], name[: token.end], name[start : token.end]))
    names = {}
    for key, members in spellings.items():
        columns = list(zip(*members, strict=True))
        names[key] = next((column[0] for column in columns if len(set(column)) == 1), min(columns[-1]))
    counts = Counter(names.values())
    return [names[key] if counts[names[key]] == 1 else f"{names[key]}_{key}" for key in keys]


def _describe_ambiguity(root: str, ambiguity: _Ambiguity) -> str:
    path, answers = ambiguity.path, []
    for token in ambiguity.tokens:
        text = path.components[token.depth][token.start : token.end]
        answers.append(f"if it is {text!r}, add --set patient_pattern='{build_pattern(path, token)}'")
    whole_path = build_pattern(path, ambiguity.tokens[-1], with_directories=True)
    return (
        f"{root}: which part of {str(path)!r} is the patient? In this layout, either name could be the patient "
        f"ID.\n  " + "\n  ".join(answers) + f"\n  if it takes both, add --set patient_pattern='{whole_path}'\n"
        "  or use a list with a 'patient' column"
    )


def _check_splits(
    images: Sequence[Path],
    paths: Sequence[TokenizedPath],
    tokens: Sequence[Token],
    patients: Sequence[str],
    splits: Sequence[str],
) -> None:
    """Raise if an inferred patient is in two splits, which is a leak or a numbering that restarts in each split."""
    first_indices: dict[str, int] = {}
    for index, patient in enumerate(patients):
        first = first_indices.setdefault(patient, index)
        if splits[first] == splits[index]:
            continue
        path, token = paths[index], tokens[index]
        if paths[first].components[token.depth + 1 :] == path.components[token.depth + 1 :]:
            pattern = f"({'[^/]+/' * (len(path.components) - 1)}[^/]+)$"
        else:
            pattern = build_pattern(path, token, with_directories=True)
        raise AmbiguousPatientError(
            f"{images[first]} is in {splits[first]} and {images[index]} in {splits[index]}, but both are named like "
            f"the patient {patient!r}. Are they one patient? If so, put each patient in one split. If not, add "
            f"--set patient_pattern='{pattern}', or use a list with a 'patient' column"
        )
