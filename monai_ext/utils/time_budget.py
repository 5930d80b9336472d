"""Validate a training's time budget, which both the plan and the trainer use."""

from monai_ext.utils.errors import InputError


def check_minutes(minutes: float | None) -> None:
    """Raise `InputError` unless `minutes` is a positive number or None."""
    if minutes is not None and not (isinstance(minutes, int | float) and minutes > 0):
        raise InputError(f"minutes must be a positive number, got {minutes!r}")
