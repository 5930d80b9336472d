"""Import torch-geometric when it is first needed, since the import is slow."""

import warnings
from functools import cache
from typing import Any


@cache
def import_torch_geometric() -> Any:
    """Return the package, without the TorchScript deprecation warning that its own import raises."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import torch_geometric

    return torch_geometric
