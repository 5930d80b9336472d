import logging
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from monai.utils import set_determinism

from monai_ext.bundle import train_bundle
from monai_ext.bundle.workers import PRELOADED_MODULES
from monai_ext.cli.main import main
from monai_ext.phantoms import write_lesion_phantoms
from tests.installed_bundles import UNAVAILABLE_BUNDLES

RENDERING_TESTS = ("tests/apps", "tests/visualize", "tests/bundle/test_every_bundle", "tests/bundle/test_comparison")


def pytest_configure():
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    if "PYTEST_XDIST_WORKER" in os.environ:  # the xdist workers already use all cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value in UNAVAILABLE_BUNDLES for value in parameters):
        pytest.skip("a module that the bundle requires is not installed")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("MONAI_EXT_DATA"):
        pytest.skip("MONAI_EXT_DATA is not set")
    return Path(os.environ["MONAI_EXT_DATA"])


@pytest.fixture
def peer_libraries(monkeypatch):
    """Make highdicom, rt-utils and transformers importable. ``make test-slow`` installs them."""
    if not os.environ.get("MONAI_EXT_TEST_LIBRARIES"):
        pytest.skip("MONAI_EXT_TEST_LIBRARIES is not set")
    monkeypatch.syspath_prepend(os.environ["MONAI_EXT_TEST_LIBRARIES"])


@pytest.fixture(autouse=True)
def _restore_logging():
    """Undo the CLI's configuration of the package logger, so that later tests do not inherit it."""
    logger = logging.getLogger("monai_ext")
    yield
    logger.handlers = []
    logger.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _set_global_seed():
    """Seed torch and every new Compose, so that no test depends on the seed that a previous training left."""
    set_determinism(0)


@pytest.fixture(scope="module", autouse=True)
def _skip_figure_rendering(request):
    """Rendering a report's figures is 40% of a short training, so only the modules in `RENDERING_TESTS` do it."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not request.node.nodeid.startswith(RENDERING_TESTS):
            monkeypatch.setattr("monai_ext.visualize.report._encode_data_uri", lambda figure: "data:,")
        yield


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    return write_lesion_phantoms(tmp_path_factory.mktemp("phantoms"), patients=10)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, phantoms):
    """Trained once for all xdist workers, each of which gets a copy."""
    base_directory = tmp_path_factory.getbasetemp()
    run = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "trained_run"
    with FileLock(run.with_suffix(".lock")):
        if not run.exists():
            train_bundle("lesion_2d_segmentation", phantoms, run, settings={"epochs": 3, "steps_per_epoch": 50})
    return shutil.copytree(run, tmp_path_factory.mktemp("trained") / "run")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Return a function that runs ``monai-ext``, checks the exit code, and returns stdout or, on error, stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, code=0):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert exit_info.value.code == code, output.err
        return output.err if code else output.out

    return run_command
