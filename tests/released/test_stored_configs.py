"""The released configs and presets, which every run copies, still resolve. This covers what no tiny run uses."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from monai.bundle import ConfigParser

from monai_ext.bundle import load_network

from .releases import parametrize_releases

parametrize_bundles = parametrize_releases("bundle", lambda release: release.manifest["presets"])


@pytest.fixture
def root(release, bundle, tmp_path):
    release.extract_archives(tmp_path, "bundles")
    return Path("bundles", bundle)


def load_config(root, name, preset="default"):
    overlays = [] if preset == "default" else [root / "configs/presets" / f"{preset}.json"]
    return ConfigParser.load_config_files([root / "configs" / f"{name}.json", *overlays])


def iterate_nodes(node):
    yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from iterate_nodes(child)


def list_import_paths(node):
    """The dotted paths that one config node imports, apart from its ``_target_``."""
    if isinstance(node, dict) and node.get("_target_") == "pydoc.locate":
        return [node["path"]]
    if not (isinstance(node, str) and node.startswith("$")):
        return []
    if match := re.fullmatch(r"\$(?:from (\S+) )?import (\S+)(?: as \w+)?", node):
        return [".".join(filter(None, match.groups()))]
    return re.findall(r"(?<![@\w.])(?:monai_ext|monai|torch)(?:\.\w+)+", node)


def check_component(component):
    """Raise unless the ``_target_`` can be imported and called with the stored arguments."""
    target = pkgutil.resolve_name(component["_target_"])
    assert callable(target)
    if not inspect.isbuiltin(target):
        arguments = {key: value for key, value in component.items() if not re.fullmatch(r"_\w+_", key)}
        signature = inspect.signature(target)
        (signature.bind_partial if component.get("_mode_") == "callable" else signature.bind)(**arguments)


@parametrize_bundles
def test_stored_targets_accept_their_stored_arguments(release, bundle, root):
    configs = [load_config(root, path.stem) for path in root.glob("configs/*.json")]
    configs += [load_config(root, "train", preset) for preset in release.manifest["presets"][bundle]]
    nodes = list(iterate_nodes(configs))
    components = [node for node in nodes if isinstance(node, dict) and "_target_" in node]
    paths = {path for node in nodes for path in list_import_paths(node)}
    paths.add(load_config(root, "metadata")["monai_ext"]["demo"]["phantoms"])
    assert components

    errors = set()
    for component in components:
        try:
            check_component(component)
        except (AttributeError, ImportError, TypeError) as error:
            errors.add(f"{component['_target_']}: {error}")
    for path in paths:
        try:
            pkgutil.resolve_name(path)
        except (AttributeError, ImportError) as error:
            errors.add(f"{path}: {error}")
    assert sorted(errors) == []


@pytest.mark.slow
@parametrize_bundles
def test_full_size_weights_of_every_preset_load(bundle, root):
    """A run of each preset is simulated by its config and by constant weights with the released names and shapes."""
    layouts = json.loads((root / "weight_shapes.json").read_text())
    defaults = {name: load_config(root, name) for name in ("train", "inference", "evaluate")}
    presets = {preset: load_config(root, "train", preset) for preset in layouts}
    (root / "models").mkdir()
    for preset, shapes in layouts.items():
        changes = {key: value for key, value in presets[preset].items() if value != defaults["train"].get(key)}
        for name, config in defaults.items():
            (root / "configs" / f"{name}.json").write_text(json.dumps(config | changes))
        torch.save({key: torch.ones(()).expand(shape) for key, shape in shapes.items()}, root / "models/model.pt")

        tensors = list_floating_point_tensors(load_network(root))
        assert tensors, preset
        assert all(tensor.eq(1).all() for tensor in tensors), preset


def list_floating_point_tensors(network):
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
