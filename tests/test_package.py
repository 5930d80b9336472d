import importlib
import inspect
import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import monai

from monai_ext.bundle import list_bundles

NAMESPACES = [
    "ops",
    "data",
    "phantoms",
    "networks",
    "losses",
    "metrics",
    "transforms",
    "inferers",
    "engines",
    "visualize",
    "bundle",
    "handlers",
    "apps",
]


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_namespaces_do_not_import_slow_dependencies():
    added = run_python(
        "import sys, monai; before = set(sys.modules)\n"
        + "".join(f"from monai_ext.{name} import *\n" for name in NAMESPACES)
        + "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    ).split()
    assert "monai_ext" in added
    assert not {"numba", "SimpleITK", "itk", "jinja2", "typer"} & set(added)


def test_help_does_not_import_torch():
    output = run_python(
        "import sys, contextlib; from monai_ext.cli.main import main\n"
        "for command in ([], ['train'], ['normalize']):\n"
        "    with contextlib.suppress(SystemExit): main([*command, '--help'])\n"
        "print('torch' in sys.modules)"
    )
    assert "crossval" in output
    assert output.split()[-1] == "False"


def test_submodules_do_not_shadow_exported_names():
    for namespace in NAMESPACES:
        package = importlib.import_module(f"monai_ext.{namespace}")
        assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & set(package.__all__)


def test_names_do_not_shadow_monai():
    for namespace in NAMESPACES:
        inspect.getmembers(importlib.import_module(f"monai_ext.{namespace}"))

    def list_defined_names(package):
        return {
            name
            for module_name, module in list(sys.modules.items())
            if module_name.split(".")[0] == package
            for name, value in vars(module).items()
            if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == module_name
        }

    monai_names = list_defined_names(monai.__name__)
    assert "VNet" in monai_names
    assert {
        name for name in list_defined_names("monai_ext") & monai_names if name[0] != "_" and name != "main"
    } == set()


def test_wheel_contains_bundles_and_templates(tmp_path):
    root = Path(__file__).parents[1]
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, root]
    subprocess.run(command, check=True, capture_output=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    for name, root_directory in list_bundles().items():
        files = {
            f"monai_ext/bundles/{name}/{path.relative_to(root_directory)}"
            for path in root_directory.rglob("*")
            if path.is_file()
        }
        assert files <= names
    assert {"monai_ext/visualize/templates/report.html", "monai_ext/bundle/templates/card.md"} <= names
