"""Parse and validate config overrides, and escape values that MONAI must not evaluate."""

import ast
import inspect
import json
import pydoc
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from monai_ext.bundle.config_tree import map_strings
from monai_ext.bundle.location import format_suggestion
from monai_ext.data import InputError

__all__ = ["parse_settings"]

_CLI_OPTIONS = {"ensemble": "--with", "probabilities": "--probabilities"}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", list: "a list, such as [1, 2]"}


def parse_settings(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse ``ID=VALUE`` strings into a dictionary. A value is a JSON or Python literal, or else a plain string."""
    settings = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator or not key.strip():
            raise InputError(f"--set {pair}: expected ID=VALUE")
        unquoted_list = re.fullmatch(r"\[(.*)\]", text)  # a shell strips the quotes from ["a","b"]
        value: Any = (
            [word.strip() for word in unquoted_list[1].split(",")] if unquoted_list and "pattern" not in key else text
        )
        for parse in (ast.literal_eval, json.loads):
            with suppress(ValueError, SyntaxError, TypeError):
                value = parse(text)
        settings[key.strip()] = value
    return settings


def escape_config(value: Any) -> Any:
    """Return config content that evaluates to `value`, whatever characters its strings contain.

    MONAI evaluates strings that start with ``$``, ``@`` or ``%``, and rewrites every ``#``.
    """

    def escape_string(text: str) -> str:
        return "$" + ascii(text).replace("@", r"\x40").replace("#", r"\x23") if re.search(r"^[$@%]|#", text) else text

    return map_strings(escape_string, value)


def escape_metadata(value: Any) -> Any:
    """Prefix an apostrophe to strings that MONAI would run as an import or a macro. Other tools read them verbatim."""
    return map_strings(lambda text: "'" + text if text.startswith(("$", "%")) else text, value)


def check_setting(config: Mapping[str, Any], key: str, value: Any) -> None:
    """Raise `InputError` if `config` has no id `key`, or if the type of `value` differs from that of the item."""
    node: Any = config
    parts = re.split("#|::", key)
    for depth, part in enumerate(parts, 1):
        valid_keys = [str(index) for index in range(len(node))] if isinstance(node, list) else []
        if isinstance(node, Mapping):
            valid_keys = [*node, *(_list_parameters(node) if depth == len(parts) else ())]
        if part not in valid_keys:
            prefix = "".join(f"{parent}#" for parent in parts[: depth - 1])
            if key in _CLI_OPTIONS:
                raise InputError(f"this bundle does not support {_CLI_OPTIONS[key]}")
            raise InputError(
                f"unknown config id '{key}'{format_suggestion(prefix + part, [prefix + name for name in valid_keys])}"
            )
        node = node[int(part)] if isinstance(node, list) else node.get(part)
    value_type = list if isinstance(value, tuple) else type(value)
    if (
        type(node) in _TYPE_DESCRIPTIONS
        and value is not None
        and value_type is not type(node)
        and (type(node), value_type) != (float, int)
    ):
        raise InputError(f"{key} must be {_TYPE_DESCRIPTIONS[type(node)]}, got {value!r}")


def _list_parameters(component: Mapping[str, Any]) -> list[str]:
    """Return the parameter names of a component's ``_target_``, including those that the config omits."""
    target = pydoc.locate(component.get("_target_", ""))
    names = ["_disabled_"] if callable(target) else []
    for signature_owner in getattr(target, "__mro__", [target] if names else []):
        parameters = inspect.signature(signature_owner).parameters
        names += parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            break  # otherwise the base class receives the remaining keyword arguments
    return names
