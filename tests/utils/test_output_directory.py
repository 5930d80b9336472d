import pytest

from monai_ext.data import InputError, claim_folder


def test_directory_lock_is_exclusive_and_cleans_up(tmp_path):
    (tmp_path / ".partial-0.png").touch()
    with claim_folder(tmp_path), pytest.raises(InputError, match="another process"), claim_folder(tmp_path):
        pass
    with claim_folder(tmp_path):
        pass
    assert not list(tmp_path.iterdir())
