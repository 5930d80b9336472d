import numpy as np
import pytest
from scipy import signal

from monai_ext.ops.spectra.peak_loops import measure_peaks


@pytest.mark.parametrize(("length", "radius"), [(1, 25), (3, 25), (2000, 4), (2000, 40)])
@pytest.mark.parametrize("decimals", [0, 6])  # integers have plateaus and equal minima
def test_peaks_equal_those_of_scipy(length, radius, decimals):
    rng = np.random.default_rng(0)
    values, min_prominences = rng.normal(size=length).cumsum().round(decimals), rng.uniform(0.1, 2, length)
    apexes, properties = signal.find_peaks(values, prominence=min_prominences, wlen=2 * radius + 1)
    bases = tuple(properties[key] for key in ("prominences", "left_bases", "right_bases"))
    widths, _, left, right = signal.peak_widths(values, apexes, prominence_data=bases)
    assert len(apexes) > 50 or length < 2000
    expected = apexes, (left + right) / 2, widths, bases[0]
    np.testing.assert_allclose(measure_peaks(values, min_prominences, radius), expected, rtol=1e-12)
