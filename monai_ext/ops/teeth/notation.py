"""Conversion between FDI numbers and the Universal and Palmer notations of permanent teeth."""

import re

from monai_ext.ops.teeth.arch import UNIVERSAL_TO_FDI

# By FDI quadrant: upper right, upper left, lower left, lower right.
PALMER_QUADRANTS = ("UR", "UL", "LL", "LR")
_PALMER_SYMBOLS = str.maketrans(dict(zip("┘└┌┐⏌⎿⎾⏋", 2 * PALMER_QUADRANTS, strict=True)))


def convert_to_universal(fdi_number: int) -> int:
    """Return the Universal number, from 1 to 32, of `fdi_number`."""
    return UNIVERSAL_TO_FDI.tolist().index(fdi_number)


def format_palmer(fdi_number: int) -> str:
    """Return `fdi_number` in the alphanumeric Palmer notation: ``UR6`` for 16."""
    return f"{PALMER_QUADRANTS[fdi_number // 10 - 1]}{fdi_number % 10}"


def parse_palmer(text: str) -> int | None:
    """Return the FDI number of a tooth such as ``UR6`` or ``6┘``, or None if `text` is not in Palmer notation."""
    match = re.fullmatch(r"([UL][RL])([1-8])|([1-8])([UL][RL])", text.translate(_PALMER_SYMBOLS).strip().upper())
    return match and 10 * (PALMER_QUADRANTS.index(match[1] or match[4]) + 1) + int(match[2] or match[3])
