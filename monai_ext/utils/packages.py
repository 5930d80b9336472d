"""Check for dependencies that are not installed on every Python version."""

from collections.abc import Iterable
from importlib.util import find_spec

from monai_ext.utils.errors import InputError


def check_installed(modules: Iterable[str], feature: object) -> None:
    """Raise `InputError` if one of the top-level `modules`, which `feature` requires, is not installed."""
    for name in modules:
        if find_spec(name) is None:
            raise InputError(
                f"{feature}: requires the package {name}, which is not installed; if it has no build for this Python, "
                "use Python 3.14"
            )
