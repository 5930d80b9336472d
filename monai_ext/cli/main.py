"""The entry point. The CLI modules import torch only when a command runs, so that ``--help`` is fast."""

import atexit
import functools
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from monai_ext.cli import bundles, msi, sharing
from monai_ext.cli.compare_stains import handle_compare_stains
from monai_ext.cli.deferred_imports import defer_optional_imports
from monai_ext.cli.embed import handle_embed
from monai_ext.cli.experiment import handle_experiment
from monai_ext.cli.inspection import handle_inspect
from monai_ext.cli.normalize import handle_normalize
from monai_ext.utils.distributed import get_process_rank

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _add_command(
    name: str,
    handler: Callable[..., None],
    module: str = "monai",
    group: typer.Typer = app,
    defer_imports: bool = False,
) -> None:
    """Register `handler` as the command `name`, which first imports `module` without garbage collection.

    `defer_imports` suits short commands. Training needs most of the libraries that it would defer.
    """

    @group.command(name)
    @functools.wraps(handler)
    def run_command(**options: Any) -> None:
        if "monai" not in sys.modules:
            # Importing MONAI creates many long-lived objects, which the collector would traverse repeatedly.
            gc.disable()
            if defer_imports:
                with defer_optional_imports():
                    importlib.import_module("monai")
            importlib.import_module(module)
            gc.freeze()
            # Frozen cycles would outlive the interpreter, and Triton's nanobind bindings report each one as a leak.
            atexit.register(gc.unfreeze)
            gc.enable()
        handler(**options)


_add_command("list", bundles.handle_list, defer_imports=True)
_add_command("demo", bundles.handle_demo)
_add_command("inspect", handle_inspect, defer_imports=True)
_add_command("train", bundles.handle_train)
_add_command("infer", bundles.handle_infer, defer_imports=True)
_add_command("evaluate", bundles.handle_evaluate, defer_imports=True)
_add_command("compare", bundles.handle_compare)
_add_command("crossval", bundles.handle_crossval)
_add_command("experiment", handle_experiment)
_add_command("normalize", handle_normalize, "monai_ext.inferers.stain.files")
_add_command("compare-stains", handle_compare_stains)
_add_command("embed", handle_embed)
_add_command("verify", sharing.handle_verify)
_add_command("export", sharing.handle_export)
_add_command("publish", sharing.handle_publish)

_msi_group = typer.Typer(no_args_is_help=True, description="Explore mass spectrometry images without labels.")
app.add_typer(_msi_group, name="msi")
_add_command("images", msi.handle_images, "monai_ext.apps.spectra.sections", _msi_group)
_add_command("segment", msi.handle_segment, "monai_ext.apps.spectra.sections", _msi_group)
_add_command("export", msi.handle_export, "monai_ext.apps.spectra.sections", _msi_group)


# This only documents the program and ``--debug``, which `main` removes from the arguments at any position.
@app.callback()
def _declare_options(
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks. Works after the command too.")] = False,
) -> None:
    """Train, run, score and publish the bundles of monai_ext."""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up on each call, because a progress bar replaces it to print above itself.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default ``sys.argv[1:]``. An error prints a short message and exits with 1."""
    exit_code: Any = 1
    if arguments is None and "monai" not in sys.modules:  # the process exists only for this command
        # Registered before any import, so that it runs after the exit handlers of all libraries.
        atexit.register(lambda: _exit_without_teardown(exit_code))
    try:
        _run_app(sys.argv[1:] if arguments is None else arguments)
    except SystemExit as system_exit:
        exit_code = system_exit.code or 0
        raise


def _exit_without_teardown(exit_code: int) -> None:
    """Exit without deallocating the thousands of modules that MONAI imports, which takes over a second."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)


def _run_app(arguments: list[str]) -> None:
    logger = logging.getLogger("monai_ext")
    logger.handlers = [_StderrHandler()]
    is_rank_zero = get_process_rank() == 0  # under torchrun, only rank 0 prints
    logger.setLevel(logging.INFO if is_rank_zero else logging.WARNING)
    logging.getLogger("ignite").handlers = [logging.NullHandler()]  # Ignite would log every error a second time
    try:
        with redirect_stdout(sys.stdout if is_rank_zero else io.StringIO()):
            app([argument for argument in arguments if argument != "--debug"], prog_name="monai-ext")
    except Exception as error:
        if "--debug" in arguments:
            raise
        print(f"error: {_format_error(error)}", file=sys.stderr)
        sys.exit(1)


def _format_error(error: BaseException) -> str:
    from monai_ext.data import find_input_error

    if input_error := find_input_error(error):
        return str(input_error)
    while error.__cause__ is not None:  # MONAI's wrappers only name the config item
        error = error.__cause__
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line} (--debug shows the traceback)"
