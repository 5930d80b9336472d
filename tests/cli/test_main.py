import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_text"),
    [
        (["--help"], 0, "crossval"),
        (["--no-such-flag"], 2, "No such option"),
        (["verify", "absent"], 1, "error: absent"),
    ],
)
def test_process_flushes_output_and_returns_exit_code(arguments, expected_code, expected_text):
    result = subprocess.run([sys.executable, "-m", "monai_ext.cli", *arguments], capture_output=True, text=True)
    assert result.returncode == expected_code
    assert expected_text in result.stdout + result.stderr
    assert "nanobind" not in result.stderr
