import numpy as np
import pytest
import torch

from monai_ext.data import (
    InputError,
    MassAxis,
    SpectrumReference,
    plan_spectra_training,
    read_spectra_cases,
    write_imzml,
)
from monai_ext.inferers import SpectraInferer
from monai_ext.transforms import LoadSpectra

PEAKS = np.sort(np.random.default_rng(0).choice(np.arange(600, 3000, 3), 120, replace=False) * 1.0005)
HEIGHTS = np.random.default_rng(1).lognormal(3, 1, len(PEAKS))
MARKER = 40


def write_peak_lists(path, ppm=0.0, kept=slice(None), heights=HEIGHTS, continuous=True, polarity="MS:1000130"):
    rng = np.random.default_rng(0)
    shifts = np.broadcast_to(np.reshape(ppm, (-1, 1)), (12, 1))
    spectra = [
        ((PEAKS * (1 + 1e-6 * shift))[kept], (heights * rng.lognormal(0, 0.2, len(PEAKS)))[kept]) for shift in shifts
    ]
    write_imzml(path, spectra, np.argwhere(np.ones((3, 4))) + 1, continuous, True)
    path.write_text(path.read_text().replace("<fileContent>", f'<fileContent><cvParam accession="{polarity}"/>'))
    return path


def create_loader(directory, shifts):
    for index, ppm in enumerate(shifts):
        write_peak_lists(directory / "ab"[index % 2] / f"p{index}.imzML", ppm)
    cases = read_spectra_cases(directory)
    plan = plan_spectra_training(cases, cases, recalibrate=True)
    return LoadSpectra(plan["axis"], reference=SpectrumReference(plan["reference"]))


@pytest.fixture(scope="module", params=[(0, 0), (-300, 0, 0, 400)], ids=["shared_list", "drifting_lists"])
def load(request, tmp_path_factory):
    return create_loader(tmp_path_factory.mktemp("peaks"), request.param)


def sum_around(rows, axis: MassAxis, mz):
    return rows[..., np.abs(axis.centres / mz - 1) < 100e-6].sum(-1)


@pytest.mark.parametrize("ppm", [450, np.linspace(-500, 500, 12)], ids=["file", "pixels"])
def test_shifted_peak_lists_are_recalibrated(load, tmp_path, ppm):
    spectra = load(write_peak_lists(tmp_path / "a.imzML", ppm, continuous=np.ndim(ppm) == 0))
    expected = spectra.source.spectrum(0)[1][MARKER]
    assert sum_around(spectra.read()[0, 0], load.axis, PEAKS[MARKER]) == pytest.approx(expected)
    np.testing.assert_allclose(spectra.shifts, np.broadcast_to(ppm, 12), atol=25)
    assert not spectra.is_rejected.any()


@pytest.mark.parametrize("continuous", [True, False])
def test_missing_peaks_are_an_error_only_if_the_network_uses_them(load, tmp_path, continuous):
    def classify_marker(spectra):
        logit = 3 * (sum_around(spectra[:, 0], load.axis, PEAKS[MARKER]) / HEIGHTS[MARKER]).log()
        return torch.stack([0 * logit, logit], 1)

    def predict_without(peaks):
        path = write_peak_lists(
            tmp_path / "a.imzML", kept=np.delete(np.arange(len(PEAKS)), peaks), continuous=continuous
        )
        return SpectraInferer()(load(path), classify_marker)

    torch.testing.assert_close(predict_without(range(5, 115, 10)), predict_without([]), equal_nan=False)
    with pytest.raises(InputError, match=rf"a\.imzML: is missing 11 .* depends on m/z {int(PEAKS[MARKER])}\.\d+;"):
        predict_without(range(10, 120, 10))


def test_other_polarity_is_rejected(load, tmp_path):
    with pytest.raises(InputError, match=r"a\.imzML: was measured in negative ion mode"):
        load(write_peak_lists(tmp_path / "x/a.imzML", polarity="MS:1000129"))
    write_peak_lists(tmp_path / "y/b.imzML")
    with pytest.raises(InputError, match="same polarity"):
        plan_spectra_training(cases := read_spectra_cases(tmp_path), cases)


def test_noise_on_a_shared_peak_list_is_rejected(tmp_path):
    spectra = create_loader(tmp_path / "train", (0, 0))(write_peak_lists(tmp_path / "a.imzML", heights=1))
    spectra.read()
    assert spectra.is_rejected.all()
