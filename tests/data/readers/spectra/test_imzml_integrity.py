import re

import numpy as np
import pytest

from monai_ext.data import ImzML, InputError, LazySpectra, MassAxis, read_ion_intensities, write_imzml
from monai_ext.data.readers.spectra import imzml

AXIS = MassAxis(100, 200, 3000)
SPECTRUM_BYTES = 4 * len(AXIS)


def write_file(path, continuous=True, dtype="f4"):
    values = np.random.default_rng(0).poisson(3, (6, len(AXIS)))
    write_imzml(
        path,
        [(AXIS.centres, row) for row in values],
        np.argwhere(np.ones((2, 3))) + 1,
        continuous,
        dtypes=("f8", dtype),
    )
    return values


def overwrite_bytes(path, offset_from_end, content):
    with path.with_suffix(".ibd").open("rb+") as file:
        file.seek(-offset_from_end, 2)
        file.write(content)


@pytest.mark.parametrize(
    ("options", "offset", "content", "symptom"),
    [
        ({}, 2 * SPECTRUM_BYTES, bytes(SPECTRUM_BYTES), "spectrum 5, have only zeros"),
        ({}, 6 * SPECTRUM_BYTES, bytes(6 * SPECTRUM_BYTES), "6 spectra.*only zeros"),
        ({}, 5000, bytes(512), "spectrum 6, have a zero-filled range"),
        ({}, 5000, np.random.default_rng(0).bytes(512), "implausible"),
        ({"dtype": "i4"}, 5000, np.random.default_rng(0).bytes(512), "implausible"),
        ({"continuous": False}, 2 * SPECTRUM_BYTES, bytes(512), "invalid m/z"),
    ],
    ids=["spectrum", "all", "sector", "random", "integers", "mz"],
)
def test_checksum_mismatch_with_corrupt_spectra_is_rejected(tmp_path, options, offset, content, symptom):
    write_file(path := tmp_path / "a.imzML", **options)
    overwrite_bytes(path, offset, content)
    with pytest.raises(InputError, match=rf"a\.ibd: file is corrupt.*{symptom}"):
        ImzML(path)


def test_stale_checksum_of_intact_spectra_only_warns(tmp_path):
    values = write_file(path := tmp_path / "a.imzML")
    path.write_text(re.sub(r'(?<=SHA-1" value=")\w+', "ab" * 20, path.read_text()))
    assert "no sign of corruption" in ImzML(path).flaws[0]
    np.testing.assert_array_equal(ImzML(path).intensities(range(6)), values)
    path.write_text(path.read_text().replace("IMS:1000080", "IMS:0"))
    with pytest.raises(InputError, match="no UUID shows"):
        ImzML(path)


def test_one_matching_checksum_proves_the_data(real_data):
    flaws = ImzML(real_data / "msi_us/tma_tumor_stroma/Combat_40pixel.imzML").flaws
    assert "its MD5 checksum does not match Combat_40pixel.ibd, but another checksum does" in flaws


def test_large_file_is_verified_when_a_spectrum_looks_corrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(imzml, "MAX_CHECKSUM_BYTES", 0)
    write_file(path := tmp_path / "a.imzML")
    overwrite_bytes(path, 5000, bytes(4096))
    spectra = LazySpectra(ImzML(path), AXIS)
    assert spectra.read([0]).shape == (1, 1, len(AXIS))
    for read in (spectra.read, lambda: read_ion_intensities(path, [100])):
        with pytest.raises(InputError, match="zero-filled range"):
            read()
