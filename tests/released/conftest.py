import json
import runpy
import sys

import pytest


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run ``python -m monai_ext.cli`` in this process, which saves importing torch, and return its output."""

    def run_command(*arguments, settings=None, expected_code=0):
        for key, value in (settings or {}).items():
            arguments += ("--set", f"{key}={json.dumps(value)}")
        monkeypatch.setattr(sys, "argv", ["monai-ext", *map(str, arguments)])
        exit_code = 0
        try:
            runpy.run_module("monai_ext.cli", run_name="__main__")
        except SystemExit as error:
            exit_code = error.code or 0
        output = capsys.readouterr()
        assert exit_code == expected_code, f"{' '.join(sys.argv)}\n{output.out}{output.err}"
        return output

    return run_command
