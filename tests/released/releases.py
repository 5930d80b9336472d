"""Access to the recorded releases."""

import json
import tarfile
from pathlib import Path

import pytest


class Release:
    """The fixtures of one format version."""

    def __init__(self, directory):
        self.directory = directory
        self.manifest = json.loads((directory / "manifest.json").read_text())
        self.interface = json.loads((directory / "interface.json").read_text())

    def extract_archives(self, output_directory, *names):
        for name in names:
            with tarfile.open(self.directory / f"{name}.tar.xz") as archive:
                archive.extractall(output_directory, filter="data")

    def extract_run(self, output_directory, bundle):
        """Extract ``runs/BUNDLE``, its data and its expected predictions, and return its manifest entry."""
        entry = self.manifest["runs"][bundle]
        self.extract_archives(output_directory, f"runs_{bundle}", f"data_{Path(entry['data_list']).parent.name}")
        self.extract_archives(output_directory, "expected")
        return entry


RELEASES = [Release(path) for path in sorted(Path(__file__).parent.glob("format_*"))]
assert RELEASES, "no format_N directory: every test in this package would be skipped"


def parametrize_releases(argument, list_values):
    """Parametrize `release` and `argument` over every release and each of its `list_values(release)`."""
    return pytest.mark.parametrize(
        ("release", argument),
        [
            pytest.param(release, value, id=f"{release.directory.name}-{value}")
            for release in RELEASES
            for value in list_values(release)
        ],
    )
