import numpy as np
import pytest

from monai_ext.data import InputError, write_imzml
from tests.data.spectra_files import MZ, write_section


def test_identical_input_gives_identical_files(tmp_path):
    for name in "ab":
        write_section(tmp_path / f"{name}.imzML", pixel_size=50)
    for suffix in (".imzML", ".ibd"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("spectra", "cause"),
    [
        ([(MZ, MZ), (MZ + 1, MZ)], "spectra 1 and 2 have different m/z values"),
        ([(MZ, MZ), (MZ, np.ones(3))], "spectrum 2 has 200 m/z values but 3 intensities"),
        ([(MZ, MZ)], "coordinates of shape"),
    ],
)
def test_inconsistent_input_is_rejected_and_writes_nothing(tmp_path, spectra, cause):
    with pytest.raises(InputError, match=cause):
        write_imzml(tmp_path / "a.imzML", spectra, [[1, 1], [2, 1]])
    assert not list(tmp_path.iterdir())
