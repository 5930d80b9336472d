"""The paths of the built-in bundles and their weights."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# The bundles are inside the package in a wheel, and next to it in a checkout.
BUILT_IN_BUNDLES = (_PACKAGE if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent) / "bundles"
CALIBRATION = Path("models", "calibration.pt")  # an optional file of any bundle


def get_builtin_weights(bundle: str) -> Path:
    """Return the path of the weights file of the built-in `bundle`."""
    return BUILT_IN_BUNDLES / bundle / "models" / "model.pt"
