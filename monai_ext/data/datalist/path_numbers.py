"""Tell the numbers of patients from counters and coordinates, by how they are distributed over the paths."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from monai_ext.data.datalist.path_tokens import Token, TokenizedPath, TokenType

MIN_RECORD_NUMBER_DIGITS = 5
MIN_RECORD_NUMBER = 1000  # smaller ones are zero-padded counters
TILE_STRIDE_DIVISORS = (16, 50)
MIN_GAP_FRACTION = 0.25

Column = Sequence[Token | None]


def list_varying_columns(paths: Sequence[TokenizedPath]) -> list[list[Token | None]]:
    """List the tokens at each position at which `paths` differ, with None for a shorter path."""
    positions = range(max(len(path.tokens) for path in paths))
    columns = ([path.tokens[index] if index < len(path.tokens) else None for path in paths] for index in positions)
    return [column for column in columns if len({token.value for token in column if token}) > 1]


def find_shared_values(outer: Column, inner: Column) -> list[int]:
    """Return the indices whose `inner` value occurs with more than one `outer` value."""
    outer_values = defaultdict(set)
    for name, token in zip(outer, inner, strict=True):
        if name and token:
            outer_values[token.value].add(name.value)
    return [index for index, token in enumerate(inner) if token and outer[index] and len(outer_values[token.value]) > 1]


def are_record_numbers(outer: Column, inner: Column) -> bool:
    """Return whether `inner` has long numbers that recur under several `outer` values and lie on no tile grid."""
    digits = {token.digits if token else "" for token in inner}
    if min(map(len, digits)) < MIN_RECORD_NUMBER_DIGITS or not _is_mostly_shared(outer, inner):
        return False
    numbers = list(map(int, digits))
    is_grid = any(_compute_step(numbers) % divisor == 0 for divisor in TILE_STRIDE_DIVISORS)
    return min(numbers) >= MIN_RECORD_NUMBER and not is_grid


def have_gaps(outer: Column, inner: Column) -> bool:
    """Return whether the `inner` numbers recur under several `outer` values, but are not consecutive under each."""
    numbers = defaultdict(set)
    for name, token in zip(outer, inner, strict=True):
        if name and token:
            numbers[name.value].add(int(token.digits))
    step = _compute_step(list(set().union(*numbers.values())))
    gap_count = sum(sum(number + step not in group for number in group) - 1 for group in numbers.values())
    return _is_mostly_shared(outer, inner) and gap_count > MIN_GAP_FRACTION * sum(map(len, numbers.values()))


def restore_record_numbers(paths: Sequence[TokenizedPath]) -> list[TokenizedPath]:
    """Make the last number of patch_3_3_4051937 a NUMBER, although it was tokenized as a coordinate."""
    parts = [replace(path, tokens=tuple(t for t in path.tokens if t.type is TokenType.PART)) for path in paths]
    if len(columns := list_varying_columns(parts)) < 2:
        return list(paths)
    first, last = columns[0], columns[-1]
    if not are_record_numbers(first, last) or are_record_numbers(last, first):
        return list(paths)
    return [
        replace(path, tokens=tuple(t._replace(type=TokenType.NUMBER) if t is record else t for t in path.tokens))
        for path, record in zip(paths, last, strict=True)
    ]


def _is_mostly_shared(outer: Column, inner: Column) -> bool:
    return 2 * len(find_shared_values(outer, inner)) > len(inner)


def _compute_step(numbers: Sequence[int]) -> int:
    return math.gcd(*(number - numbers[0] for number in numbers))
