"""Get the directory and the merged content of the config that MONAI is instantiating, from the call stack.

MONAI 1.6 has no public API for either. `ConfigComponent.instantiate` passes only the configured arguments, the parser
does not record its files, and the released configs pass neither value. Without this module, ``python -m monai.bundle
run`` would load the weights of whichever bundle is the working directory, and a run would lose the overrides that its
network was built with. No other module inspects the stack.
"""

import inspect
from copy import deepcopy
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

__all__ = ["own_root"]


def own_root() -> Path:
    """Return the directory of the running workflow's bundle, or, as MONAI does, the working directory outside one."""
    workflow = _find_caller(ConfigWorkflow)
    return Path.cwd() if workflow is None else workflow.config_root_path.absolute().parent


def find_running_parser() -> ConfigParser | None:
    """Return the parser that is instantiating the caller, or None outside a config."""
    return _find_caller(ConfigParser)


def get_running_config() -> dict[str, Any]:
    """Return a copy of the unparsed config that is being instantiated, with its overlays and overrides applied."""
    parser = find_running_parser()
    if parser is None:
        raise RuntimeError("this component reads the config that instantiates it, so a ConfigParser must build it")
    return {key: deepcopy(value) for key, value in parser.get().items() if key != parser.meta_key}


def _find_caller[Caller](caller_type: type[Caller]) -> Caller | None:
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), caller_type):
            return caller
        frame = frame.f_back
    return None
