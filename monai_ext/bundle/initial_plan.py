"""Read the plan of the run that provides a training's initial weights."""

from typing import Any

from monai_ext.bundle.location import find_initial_bundle, find_source_bundle, read_config
from monai_ext.utils.files import StrPath

__all__ = ["read_earlier_plan"]


def read_earlier_plan(init: StrPath | None, follow_weights: bool = False) -> dict[str, Any] | None:
    """Return the plan stored in the bundle `init`, or None if `init` is unset or a weights file.

    With `follow_weights`, a weights file gives the plan of the bundle that contains it, or else an empty one.
    """
    if root := (find_source_bundle if follow_weights else find_initial_bundle)(init):
        return read_config(root, "inference").get("plan")
    return {} if init and follow_weights else None
