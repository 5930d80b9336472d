"""Traverse the nested dictionaries and lists of an unparsed config."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from monai.bundle import ReferenceResolver


def iterate_strings(content: Any) -> Iterator[str]:
    """Yield every string in `content`, including dictionary keys."""
    if isinstance(content, str):
        yield content
    elif isinstance(content, Mapping | list | tuple):
        for item in content.items() if isinstance(content, Mapping) else content:
            yield from iterate_strings(item)


def map_strings(function: Callable[[str], str], content: Any) -> Any:
    """Return a copy of `content` with `function` applied to each string or path value. Tuples become lists."""
    if isinstance(content, Mapping):
        return {key: map_strings(function, item) for key, item in content.items()}
    if isinstance(content, list | tuple):
        return [map_strings(function, item) for item in content]
    return function(os.fspath(content)) if isinstance(content, str | os.PathLike) else content


def find_references(content: Any) -> set[str]:
    """Return the top-level ids that `content` references with ``@`` or copies with ``%``.

    >>> sorted(find_references({"a": "@net#depth", "b": ["$2 * @size", "%loss"], "_desc_": "not @this"}))
    ['loss', 'net', 'size']
    """
    ids: list[str] = []
    for text in iterate_strings(content):
        ids += [*ReferenceResolver.match_refs_pattern(text), *re.findall(r"^%(\w+)", text)]
    return {ReferenceResolver.split_id(config_id)[0] for config_id in ids}
