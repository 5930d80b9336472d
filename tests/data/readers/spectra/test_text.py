import gzip

import numpy as np
import pytest

from monai_ext.data import InputError, TextSpectrum, open_spectra


@pytest.mark.parametrize(
    "text",
    [
        "M/Z,Intensity\n100.5,7\n101.25,-2.5\n",
        '\ufeffRun 7\r\n\r\n"M.Z";"Intensity";\r\n"100,5";"7";\r\n;;\r\n101,25;-2,5;',
        "# exported\n100.5 7\n  101.25   -25e-1\n# end\n",
        '"","mass","snr","intensity"\n"1",100.5,3,7\n"2",101.25,4,-2.5\n',
        "m/z,Rel. Intensity,Intensity\n100.5,100,7\n101.25,3,-2.5\n",
        "Mass (Da);Mass error;Intensity (counts);Intensity (%);Note\n100,5;1;7;100;a.b\n101,25;1;-2,5;3;\n",
        "m/z time Intens. SN\n100.5 9 7 1\n101.25\t9  -2.5 1\n",
        "Signal export, mass spectrometry lab\n,100.5,7\n,101.25,-2.5\n",
        "m/z,Rel. Intensity,Signal-to-noise,Scan count\n100.5,7,3,1\n101.25,-2.5,4,2\n",
        "Observed m/z,Mass (Da),Intensity\n100.5,201,7\n101.25,202.5,-2.5\n",
        "m/z\tintensity\tannotation\n100.5\t7\n101.25\t-2.5\tb2\n",
        "Mass range,800,Laser intensity,40\n100.5,7\n101.25,-2.5\n",
        "100.5\t\t7\n101.25\t-2.5\n",
        "Intensity,Da\n7,100.5\n-2.5,101.25",
        "name,m/z,intensity\nfirst,100.5,7\nsecond,101.25,-2.5",
        "counts\tm/z\n7\t100.5\ncounts\tm/z\n-2.5\t101.25\n",
    ],
)
def test_common_text_layouts_are_parsed(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    (tmp_path / "a.CSV.GZ").write_bytes(gzip.compress(text.encode()))
    for name in ("a.csv", "a.CSV.GZ"):
        np.testing.assert_array_equal(open_spectra(tmp_path / name).spectrum(0), [[100.5, 101.25], [7, -2.5]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ("a,b,c\n1,2,3\n", "two columns"),
        ("1,2\n2,\n3,4\n", "line 2"),
        ("m/z,intensity\nNaN,2\n3,4\n", "line 2"),
        ("1,2\n2,nan\n", "line 2"),
        ("1.5\t2\n1,002.5\t3\n", "thousands"),
        ("1.5\t2\n2.5\t3,000\n", "thousands"),
        ("m/z;intensity\n998,5;1.911,25\n", "thousands"),
        ("998.5\t1,033.6\n", "thousands"),
        ("m/z;intensity\n999;25\n1.000;30\n", "line 3: '1.000' is ambiguous"),
        ("NaN\t2\n3\t4\n", "line 1"),
        ("1,2\n2,1e999\n", "line 2"),
        ("1,2\n#DIV/0!,3\n", "line 2"),
        ("1,2\n2,3 4\n", "line 2"),
        ("1,2\n\n2,3,4\n", "line 3"),
        ("m/z,intensity,note\n1,True,a\n2,False,b\n", "line 2"),
        pytest.param("".join(f"{index % 3},{index}\n" for index in range(60)), "swapped", id="swapped"),
        ("m/z,intensity\n", "no data rows"),
        pytest.param("1,2" + "\n" * 2**23 + "2,3", "the limit", id="too long"),
        ("m/z,snr,intensity\n1,2,3\n4,5", "line 3"),
        ("m/z,Intensity 1,Intensity 2\n1,2,3\n", "both 'Intensity 1' and 'Intensity 2'"),
    ],
)
def test_invalid_spectrum_error_names_file_and_cause(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=rf"a\.csv.*{cause}"):
        TextSpectrum(tmp_path / "a.csv")


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", "  "])
def test_parsed_numbers_match_python_float(tmp_path, delimiter):
    rng = np.random.default_rng(len(delimiter) + ord(delimiter[0]))
    formats, pads = ["%.3f", "%+.18e", "%.17g", "%.0f.", "%.30f", "%E", "%d"], ["{}", '"{}"', " {} "]
    cells = [rng.choice(formats) % value for value in rng.normal(size=400) * 10.0 ** rng.integers(-25, 25, 400)]
    rows = np.reshape([rng.choice(pads).format(cell) for cell in cells], (-1, 2))
    (tmp_path / "a.csv").write_text("\n".join(map(delimiter.join, rows)))
    actual = np.transpose(TextSpectrum(tmp_path / "a.csv").spectrum()).ravel()
    np.testing.assert_allclose(actual, list(map(float, cells)), rtol=1e-15)


def test_three_decimals_are_not_thousands(tmp_path):
    (tmp_path / "a.csv").write_text("```\nm/z,intensity\n200.000,456\n200.125,7\n```\n")
    np.testing.assert_array_equal(TextSpectrum(tmp_path / "a.csv").spectrum(), [[200, 200.125], [456, 7]])
