"""Import the names of a namespace on first use, so that a module below it can be imported without torch and MONAI.

The package ``lazy_loader`` needs a separate stub file, and cannot export a name from another package.
"""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def export_lazily(namespace: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return ``__getattr__`` and ``__dir__`` for the package `namespace`, which imports under ``if TYPE_CHECKING:``."""
    package = sys.modules[namespace]
    source_modules = {
        alias.name: str(statement.module)
        for block in ast.parse(Path(str(package.__file__)).read_bytes()).body
        if isinstance(block, ast.If)
        for statement in block.body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }

    def import_name(name: str) -> Any:
        if name not in source_modules:
            raise AttributeError(f"module {namespace!r} has no attribute {name!r}", name=name, obj=package)
        value = getattr(import_module(source_modules[name]), name)
        setattr(package, name, value)
        return value

    return import_name, lambda: sorted({*vars(package), *source_modules})
