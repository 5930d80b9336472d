"""Every import path, parameter, command, flag, preset and setting that a release documented still exists."""

import ast
import functools
import importlib
import inspect
import json
from inspect import Parameter

import pytest

from monai_ext.bundle import find_bundle, list_presets, open_workflow
from monai_ext.data import InputError

from .releases import parametrize_releases

POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def get_namespace(path):
    return path.split(".")[1]


def resolve_path(path):
    """Resolve as ``from monai_ext.NAMESPACE import NAME`` does, which prefers an attribute to a submodule."""
    package, namespace, *names = path.split(".")
    return functools.reduce(getattr, names, importlib.import_module(f"{package}.{namespace}"))


def get_signature(path):
    """The signature as a caller sees it: an instance method's has no ``self``."""
    target, (owner_path, _, name) = resolve_path(path), path.rpartition(".")
    signature, owner = inspect.signature(target), resolve_path(owner_path)
    if inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name)):
        return signature.replace(parameters=list(signature.parameters.values())[1:])
    return signature


def check_signature(path, documented_text):
    """Raise if a call that `documented_text` allows would fail, or would bind its arguments differently."""
    documented, actual = ast.parse(f"def function{documented_text}: ...").body[0].args, get_signature(path)
    positional = [argument.arg for argument in documented.args]
    keyword_only = [argument.arg for argument in documented.kwonlyargs]
    actual_positional = [name for name, parameter in actual.parameters.items() if parameter.kind in POSITIONAL_KINDS]
    actual_kinds = {parameter.kind for parameter in actual.parameters.values()}
    assert actual_positional[: len(positional)] == positional, f"expected {documented_text}, got {actual_positional}"
    assert not documented.vararg or Parameter.VAR_POSITIONAL in actual_kinds, f"*{documented.vararg.arg} is missing"
    assert not documented.kwarg or Parameter.VAR_KEYWORD in actual_kinds, f"**{documented.kwarg.arg} is missing"
    required = positional[: len(positional) - len(documented.defaults)]
    required += [name for name, default in zip(keyword_only, documented.kw_defaults, strict=True) if default is None]
    actual.bind(**dict.fromkeys(positional + keyword_only))
    actual.bind(**dict.fromkeys(required))


@parametrize_releases("namespace", lambda release: sorted(set(map(get_namespace, release.interface["signatures"]))))
def test_documented_names_keep_their_parameters(release, namespace):
    errors = []
    for path, documented_text in release.interface["signatures"].items():
        if get_namespace(path) == namespace:
            try:
                target = resolve_path(path)
                if documented_text:
                    check_signature(path, documented_text)
                if keywords := release.interface["example_keywords"].get(path):
                    inspect.signature(target).bind_partial(**dict.fromkeys(keywords))
            except (AssertionError, AttributeError, ImportError, TypeError) as error:
                errors.append(f"{path}: {str(error).splitlines()[0]}")
    assert errors == []


@parametrize_releases("command", lambda release: release.interface["flags"])
def test_documented_command_accepts_its_flags(release, command, run_cli):
    # The parser rejects an unknown flag before it handles --help. After a boolean flag, "1" is a positional argument.
    run_cli(command, "--no-such-flag", "1", "--help", expected_code=2)
    for flag in release.interface["flags"][command]:
        assert command in run_cli(command, flag, "1", "--help").out


@parametrize_releases("bundle", lambda release: release.interface["presets"])
def test_documented_bundle_keeps_its_presets(release, bundle):
    assert (find_bundle(bundle) / "configs/metadata.json").is_file()
    assert set(release.interface["presets"][bundle]) <= set(list_presets(bundle))


@parametrize_releases("config_path", lambda release: release.interface["settings"])
def test_documented_settings_are_accepted(release, config_path):
    bundle, config, *presets = config_path.split("/")
    overlays = [list_presets(bundle)[preset] for preset in presets]
    settings = release.interface["settings"][config_path]
    if config not in ("train", "inference", "evaluate"):  # only ``python -m monai.bundle`` runs the other configs
        assert settings.keys() <= json.loads((find_bundle(bundle) / "configs" / f"{config}.json").read_text()).keys()
        return

    valid_values = {"device": "cpu", "bundle_root": find_bundle(bundle)}  # their defaults are not literals
    open_workflow(bundle, config, {key: valid_values.get(key, value) for key, value in settings.items()}, overlays)
    with pytest.raises(InputError, match="no_such_setting"):
        open_workflow(bundle, config, {"no_such_setting": 1}, overlays)
