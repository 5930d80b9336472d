"""Examples for the checklist. Each module here has a list `CASES`, with one entry for each array transform."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Case:
    name: str  # of the array transform; its dictionary form is checked too
    sample: Callable  # returns a channel-first NumPy array that the transform changes
    kwargs: dict = field(default_factory=dict)  # JSON values; a random transform must have probability 1
    companions: dict = field(default_factory=dict)  # dictionary key -> factory of an additional call argument
    repeatable: bool = True  # the benchmarks may tile the sample to a larger size


def list_cases():
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [case for module in modules for case in module.CASES]
