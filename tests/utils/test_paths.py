import errno
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_ext.data import InputError, unique_stems, visible_files
from monai_ext.utils.paths import mirror_names


@settings(deadline=None, derandomize=True)
@given(st.sets(st.from_regex(r"([ab]/){0,3}(x|X|a_x|x_2|x_png)\.(png|nii\.gz)", fullmatch=True)))
def test_stems_never_collide(paths):
    assert len({stem.lower() for stem in unique_stems(sorted(paths))}) == len(paths)


def test_unreadable_directory_raises(tmp_path, monkeypatch):
    for name in ("lost+found", "p1", "p2"):
        (tmp_path / name).mkdir()
    scandir = os.scandir

    def scan_or_deny(path):
        if not path.endswith(("lost+found", "p2")):
            return scandir(path)
        raise PermissionError(errno.EACCES, "Permission denied", path)

    monkeypatch.setattr(os, "scandir", scan_or_deny)  # permissions would not stop a test that runs as root
    with pytest.raises(InputError, match=r"p2: cannot be listed \(Permission denied"):
        list(visible_files(tmp_path))


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["data"], ["normal/x", "tumor/deep/x_png", "tumor/deep/x_tif"]),
        (["data/normal"], ["x"]),
        (["data/tumor"], ["deep/x_png", "deep/x_tif"]),
        (["data/normal", "data/normal/../tumor"], ["normal/x", "tumor/deep/x_png", "tumor/deep/x_tif"]),
        (["data/normal/x.png", "data/tumor/deep/x.png"], ["normal_x", "deep_x"]),
    ],
)
def test_names_mirror_the_source_directories(tmp_path, sources, expected):
    for name in ("normal/x.png", "tumor/deep/x.png", "tumor/deep/x.tif"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).touch()
    roots = [tmp_path / source for source in sources]
    source_by_path = {path: root for root in roots for path in (visible_files(root) if root.is_dir() else [root])}
    assert list(mirror_names(source_by_path).values()) == expected
