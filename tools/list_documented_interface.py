"""List the names, signatures, commands, flags and settings that the docs of the imported `monai_ext` show.

`tools.make_released_fixtures` calls this with a released commit first on the import path.
"""

import ast
import importlib
import inspect
import json
import pydoc
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from monai_ext.bundle import list_bundles, list_presets, open_workflow
from monai_ext.cli.main import app
from monai_ext.data import InputError

PAGE_PATTERNS = ("README.md", "docs/*.md", "docs/api/*.md", "tutorials/*.*", "bundles/*/docs/README.md")
# These describe the wiring of the bundle sources, which is not a user's setting.
CONTRIBUTOR_PAGES = ("docs/architecture.md", "docs/adding-a-bundle.md")
# Any other page is about the bundles that it names, or else about all.
GENERAL_PAGES = ("README.md", "docs/commands.md", "docs/data.md", "docs/hardware.md", "docs/publishing.md")
FLAG_IDS = {"bundle_root", "device", "fold", "resume"}  # shown as flags, or as paths that publishing removes
LABEL_IDS = {"preprocessing", "inferer", "postprocessing"}  # what MONAI Label and Deploy read
SETTING_ID = r"[a-z]\w*(?:#\w+)*"


def read_page(path: Path) -> str:
    """The page as Markdown. A notebook's code cells become fenced blocks."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".ipynb":
        return text
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
    return "\n\n".join(f"```python\n{source}\n```" if cell_type == "code" else source for cell_type, source in cells)


def parse_examples(text: str) -> Iterator[ast.AST]:
    """Every syntax node of the page's Python blocks, without a notebook's shell and magic lines."""
    for code in re.findall(r"(?ms)^```python\n(.*?)^```", text):
        yield from ast.walk(ast.parse(re.sub(r"(?m)^(\s*)[!%].*", r"\1pass", code)))


def list_code_spans(text: str) -> list[str]:
    """The page's inline code."""
    return re.findall(r"`+([^`\n]+)`+", re.sub(r"(?ms)^```.*?^```", "", text))


def format_inherited_signature(target: type) -> str | None:
    """The parameters of an inherited ``__init__``, for which the API reference shows annotated class attributes."""
    if not getattr(inspect.getattr_static(target, "__init__"), "__module__", "").startswith("monai_ext"):
        return None
    parameters = [
        parameter.replace(
            annotation=parameter.empty, default=parameter.default if parameter.default is parameter.empty else ...
        )
        for parameter in inspect.signature(target).parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def list_signatures(pages: dict[str, str]) -> dict[str, str | None]:
    """The API reference: each dotted path with its parameter list, or None for an attribute."""
    signatures: dict[str, str | None] = {}
    for page, text in pages.items():
        if not page.startswith("docs/api/"):
            continue
        for name, section in re.findall(r"(?ms)^### (\w+)\n(.*?)(?=^##|\Z)", text):
            path = f"monai_ext.{Path(page).stem}.{name}"
            match = re.search(rf"(?m)^`{name}(\(.*\))`$", section)
            signatures[path] = match[1] if match else None
            target = getattr(importlib.import_module(path.rpartition(".")[0]), name)
            if inspect.isclass(target) and not {"__init__", "__new__"} & vars(target).keys():
                signatures[path] = format_inherited_signature(target)
            for member, parameters in re.findall(r"(?m)^`\.(\w+)(\(.*?\))?`:", section):
                signatures[f"{path}.{member}"] = parameters or None
    return signatures


def list_import_paths(pages: dict[str, str]) -> set[str]:
    """The public names that prose and examples show, with or without their namespace."""
    namespaces = [f"monai_ext.{Path(page).stem}" for page in pages if re.fullmatch(r"docs/api/[a-z]+\.md", page)]
    paths, words = set(namespaces), set()
    for text in pages.values():
        words.update(re.findall(r"\w+", " ".join(list_code_spans(text) + re.findall(r"(?ms)^```.*?^```", text))))
        for node in parse_examples(text):
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith("monai_ext"):
                paths.update(f"{node.module}.{alias.name}" for alias in node.names)
    for namespace in namespaces:
        members = dict(inspect.getmembers(importlib.import_module(namespace)))
        for name, member in members.items():
            # The docs introduce dictionary transforms as "each has a form whose name ends in d".
            is_shown = name in words or (namespace.endswith("transforms") and name.removesuffix("d") in words)
            if is_shown and not name.startswith("_") and not inspect.ismodule(member):
                paths.add(f"{namespace}.{name}")
    return paths


def list_example_keywords(pages: dict[str, str]) -> dict[str, list[str]]:
    """The keyword arguments that examples pass, which include inherited ones that the API reference omits."""
    keywords = defaultdict(set)
    for text in pages.values():
        nodes = list(parse_examples(text))
        imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and "monai_ext" in str(node.module)]
        paths = {alias.asname or alias.name: f"{node.module}.{alias.name}" for node in imports for alias in node.names}
        for node in nodes:
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in paths:
                keywords[paths[node.func.id]].update(keyword.arg for keyword in node.keywords if keyword.arg)
    return {path: sorted(names) for path, names in keywords.items() if names}


def list_flags(pages: dict[str, str]) -> dict[str, list[str]]:
    """Each documented command with all its flags, because prose shows flags without their command."""
    text = "\n".join(pages.values())
    return {
        name: sorted({"--debug"} | {flag for option in command.params for flag in option.opts if flag.startswith("-")})
        for name, command in typer.main.get_command(app).commands.items()  # type: ignore[attr-defined]
        if f"monai-ext {name}" in text
    }


def find_setting_ids(text: str) -> tuple[set[str], set[str]]:
    """The ids that the page assigns a value to, and the ids that it only names."""
    spans = list_code_spans(text)
    assigned = set(re.findall(rf"--set '?({SETTING_ID})=", text))
    assigned.update(match[1] for span in spans if (match := re.match(rf"({SETTING_ID})=", span)))
    for arguments in re.findall(r"monai\.bundle run((?:\\\n|.)*)", text):
        assigned.update(re.findall(r"--(\w+)", arguments))
    spans += [match[1] for span in spans if (match := re.match(r"--(\w+)", span))]
    for node in parse_examples(text):
        if isinstance(node, ast.Dict):
            spans += [key.value for key in node.keys if isinstance(key, ast.Constant) and isinstance(key.value, str)]
    return assigned, {span for span in spans if re.fullmatch(SETTING_ID, span)}


def get_default(config: dict[str, Any], setting_id: str) -> Any:
    """The value of `setting_id` in `config`, or the default argument of the component that takes it."""
    node: Any = config
    for key in setting_id.split("#"):
        node = node[key] if key in node else inspect.signature(pydoc.locate(node["_target_"])).parameters[key].default
    return node


def is_wiring(value: Any) -> bool:
    """Whether a config item is a component or a list of steps, as opposed to a value."""
    return isinstance(value, dict) or '"_target_"' in json.dumps(value) or str(value).startswith(("@", "['$", "['@"))


def list_accepted_settings(
    bundle: str, config_name: str, overlays: list[Path], assigned: set[str], named: set[str]
) -> dict[str, Any]:
    """Those of the ids that the config accepts, each with its default if that is a literal, or else with None."""
    config, accepted = open_workflow(bundle, config_name, overlays=overlays).parser.get(), {}
    for setting_id in assigned | named:
        if setting_id.partition("#")[0] in config:
            with suppress(InputError):  # a nested id of another network
                open_workflow(bundle, config_name, {setting_id: None}, overlays)
                default = get_default(config, setting_id)
                if setting_id in assigned or not is_wiring(default):
                    accepted[setting_id] = None if is_wiring(default) or "$" in json.dumps(default) else default
    return accepted


def list_settings(pages: dict[str, str]) -> dict[str, dict[str, Any]]:
    """The documented ids of each ``BUNDLE/CONFIG``, and those that need a preset under ``BUNDLE/train/PRESET``."""
    bundles, settings = list_bundles(), {}
    assigned_ids, named_ids = defaultdict(set), defaultdict(set)
    for page, text in pages.items():
        if page not in CONTRIBUTOR_PAGES and not page.startswith("docs/api/"):
            assigned, named = find_setting_ids(text)
            subjects = [] if page in GENERAL_PAGES else [name for name in bundles if name in page + text]
            for name in subjects or bundles:
                assigned_ids[name] |= assigned
                named_ids[name] |= named
    for name, root in bundles.items():
        assigned, named = assigned_ids[name] | FLAG_IDS, named_ids[name]
        for path in root.glob("configs/*.json"):
            if path.stem != "metadata":
                extra_ids = LABEL_IDS if path.stem == "inference" else set()
                settings[f"{name}/{path.stem}"] = list_accepted_settings(
                    name, path.stem, [], assigned | extra_ids, named
                )
        for preset, path in list_presets(name).items():
            remaining = assigned - settings[f"{name}/train"].keys()
            if accepted := list_accepted_settings(name, "train", [path], remaining, set()):
                settings[f"{name}/train/{preset}"] = accepted
    return settings


def list_interface(export_directory: Path) -> str:
    """The listing as JSON text, with one entry a line."""
    files = sorted(path for pattern in PAGE_PATTERNS for path in export_directory.glob(pattern))
    pages = {path.relative_to(export_directory).as_posix(): read_page(path) for path in files}
    sections = {
        "signatures": dict.fromkeys(list_import_paths(pages)) | list_signatures(pages),
        "example_keywords": list_example_keywords(pages),
        "flags": list_flags(pages),
        "settings": list_settings(pages),
        "presets": {name: sorted(list_presets(name)) for name in list_bundles()},
    }
    blocks = []
    for title, entries in sections.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(entries[key], sort_keys=True)}" for key in sorted(entries)]
        blocks.append(f' "{title}": {{\n' + ",\n".join(lines) + "\n }")
    return "{\n" + ",\n".join(blocks) + "\n}\n"
