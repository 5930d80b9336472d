"""Write ``docs/api`` from the docstrings of each namespace's public names: ``python -m tools.make_api_reference``."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import torch

from monai_ext.transforms.stain.method import StainMethod

ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT / "docs" / "api"
Definition = ast.ClassDef | ast.FunctionDef


def generate_pages() -> dict[Path, str]:
    """Return the text of each page by its path."""
    pages, rows = {}, []
    for init in sorted(ROOT.glob("monai_ext/*/__init__.py")):
        tree, namespace = _parse_file(init), init.parent.name
        # A lazy namespace has its imports under ``if TYPE_CHECKING:``.
        statements = next((node.body for node in tree.body if isinstance(node, ast.If)), tree.body)
        imports = [node for node in statements if isinstance(node, ast.ImportFrom)]
        if imports:
            parts = [f"# monai_ext.{namespace}", ast.get_docstring(tree) or "", *map(_describe_module, imports)]
            pages[OUTPUT_DIRECTORY / f"{namespace}.md"] = "\n\n".join(parts) + "\n"
            rows.append(f"| [`monai_ext.{namespace}`]({namespace}.md) | {parts[1]} |\n")
    header = "# API reference\n\n`make docs` writes these pages from the docstrings.\n\n"
    return pages | {OUTPUT_DIRECTORY / "README.md": header + "| Namespace | Contents |\n|---|---|\n" + "".join(rows)}


def format_constructor(class_: type) -> str:
    """Return the parameter list of a class, whether its constructor is defined, inherited or generated from fields."""
    for base in class_.__mro__:
        if base in (object, torch.nn.Module):  # these accept ``*args`` and ``**kwargs`` only to reject them
            break
        constructor = vars(base).get("__init__")
        if "_fields" in vars(base) or (constructor and dataclasses.is_dataclass(base)):
            return f"({', '.join(_list_fields(base))})"
        if constructor and constructor.__name__ == "__init__":  # a protocol's placeholder has another name
            # A built-in constructor, such as that of dict or ValueError, has no source.
            return _format_parameters(_parse_object(constructor)) if inspect.isfunction(constructor) else ""
    return "()"


def _list_fields(class_: type) -> list[str]:
    """Return the fields of a dataclass or named tuple, with their defaults as the source spells them."""
    fields = {
        ast.unparse(item.target): f"={ast.unparse(item.value)}" if item.value else ""
        for base in reversed(class_.__mro__)
        if base.__module__.startswith("monai_ext")
        for item in _parse_object(base).body
        if isinstance(item, ast.AnnAssign)
    }
    return [name + fields[name] for name in inspect.signature(class_).parameters]


def _parse_file(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))


def _parse_object(definition: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def _describe_module(imported: ast.ImportFrom) -> str:
    module = importlib.import_module(str(imported.module))
    source = Path(*module.__name__.split(".")).with_suffix(".py")
    tree, public_names = _parse_file(ROOT / source), {alias.name for alias in imported.names}
    summary = " ".join((ast.get_docstring(tree) or "").partition("\n\n")[0].split())
    parts = [f"## [{Path(*source.parts[2:]).with_suffix('').as_posix()}](../../{source.as_posix()})", summary]
    nodes = [node for node in tree.body if isinstance(node, Definition) and node.name in public_names]
    return "\n\n".join(parts + [_describe_definition(node, getattr(module, node.name)) for node in nodes])


def _describe_definition(node: Definition, definition: Any) -> str:
    if isinstance(node, ast.ClassDef):
        signature = format_constructor(definition)
        methods = [item for item in _list_class_body(node, definition) if isinstance(item, ast.FunctionDef)]
    else:
        signature, methods = _format_parameters(node), []
    parts = [f"### {node.name}", f"`{node.name}{signature}`", _format_docstring(ast.get_docstring(node) or "")]
    for method in methods:
        if (docstring := ast.get_docstring(method)) and (method.name == "__call__" or method.name[0] != "_"):
            is_property = any("property" in ast.unparse(decorator) for decorator in method.decorator_list)
            parameters = "" if is_property else _format_parameters(method)
            parts.append(f"`.{method.name}{parameters}`: {_format_docstring(docstring)}")
    return "\n\n".join(filter(None, parts))


def _list_class_body(node: ast.ClassDef, class_: type) -> list[ast.stmt]:
    """Return the statements of a class, and of a direct base that is documented only through it."""
    return node.body + (_parse_object(StainMethod).body if StainMethod in class_.__bases__ else [])


def _format_parameters(node: ast.FunctionDef) -> str:
    """Return the parameter list without annotations, which would double its length."""
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return "(" + re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args)) + ")"


def _format_docstring(docstring: str) -> str:
    """Convert a Google-style docstring to Markdown."""
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if ">>> " in paragraph:
            paragraph = f"```pycon\n{textwrap.dedent(body if title == 'Example' else paragraph)}\n```"
        elif title in ("Args", "Attributes"):
            paragraph = f"{title}:\n\n" + re.sub(r"(?m)^(\*{0,2}\w[\w, ]*):", r"- `\1`:", textwrap.dedent(body))
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for path, text in generate_pages().items():
        path.write_text(text, encoding="utf-8")
