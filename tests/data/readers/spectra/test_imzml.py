import pickle
import re
import warnings

import numpy as np
import pytest
from monai.transforms import LoadImage

from monai_ext.data import ImzML, ImzMLReader, InputError, MassAxis, open_spectra, write_imzml
from monai_ext.data.readers.spectra import imzml_index

COORDINATES = np.array([[1, 1], [2, 1], [4, 1], [1, 3], [3, 3], [4, 3]])


def write_test_file(directory, name="a.imzML", coordinates=COORDINATES, continuous=True, **options):
    rng = np.random.default_rng(0)
    sizes = [40] * len(coordinates) if continuous else rng.integers(0, 3, len(coordinates)) * 20
    spectra = [(np.linspace(100, 200, size), rng.integers(1, 100, size).astype(float)) for size in sizes]
    write_imzml(directory / name, spectra, coordinates, continuous, **options)
    return directory / name, spectra


def edit_xml(path, *pairs):
    text = path.read_text()
    for pattern, replacement in pairs:
        text, count = re.subn(pattern, replacement, text)
        assert count
    path.write_bytes(text.encode("latin-1"))


def assert_contains_spectra(file, spectra, coordinates=COORDINATES):
    assert len(file) == len(spectra)
    np.testing.assert_array_equal(file.coordinates[:, : coordinates.shape[1]], coordinates)
    for actual, expected in zip(file, spectra, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("continuous", [True, False])
@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("dtypes", [("f8", "f4"), ("f4", "f8"), ("f8", "i4"), ("f4", "i8"), ("f8", "i2"), ("f8", "f2")])
def test_round_trip_preserves_spectra(tmp_path, continuous, compress, dtypes):
    coordinates = np.column_stack([COORDINATES, [1, 1, 2, 2, 3, 3]])
    path, spectra = write_test_file(tmp_path, "é 1.IMZML", coordinates, continuous, compress=compress, dtypes=dtypes)
    path.with_suffix(".ibd").rename(path.with_suffix(".IBD"))
    file = pickle.loads(pickle.dumps(ImzML(path)))
    assert_contains_spectra(file, spectra, coordinates)
    for rows in ([1, 2, 3], [4, 0], []) if continuous else ():
        assert file.intensities(rows).tolist() == [spectra[row][1].tolist() for row in rows]
    assert (file.flaws, file.is_continuous, file.spectrum(0)[1].dtype) == ([], continuous, dtypes[1])


@pytest.mark.parametrize("mode", ["continuous", "processed"])
def test_files_are_interchangeable_with_pyimzml(tmp_path, mode):
    writer, parser = (pytest.importorskip(f"pyimzml.ImzML{part}") for part in ("Writer", "Parser"))
    from pyimzml.compression import ZlibCompression

    our_file, spectra = write_test_file(tmp_path)
    with parser.ImzMLParser(str(our_file)) as their_file:
        np.testing.assert_allclose([their_file.getspectrum(index) for index in range(6)], spectra)
    with writer.ImzMLWriter(str(tmp_path / "b.imzML"), mode=mode, intensity_compression=ZlibCompression()) as file:
        for spectrum, position in zip(spectra, COORDINATES.tolist(), strict=True):
            file.addSpectrum(*spectrum, tuple(position))
    assert_contains_spectra(ImzML(tmp_path / "b.imzML"), spectra)


def test_real_files_match_pyimzml(real_data):
    parser = pytest.importorskip("pyimzml.ImzMLParser")
    paths = {path.stem: path for path in (real_data / "msi_us").rglob("*") if path.suffix.lower() == ".imzml"}
    assert len(paths) >= 19
    np.testing.assert_array_equal(
        list(ImzML(paths.pop("tiny_continuous"))), [[range(1, 6), range(6, 11)], [range(1, 6), range(10, 5, -1)]]
    )
    for path in paths.values():
        with (
            warnings.catch_warnings(action="ignore"),
            parser.ImzMLParser(str(path)) as their_file,
            ImzML(path) as our_file,
        ):
            np.testing.assert_array_equal(our_file.coordinates, their_file.coordinates)
            for index in range(len(our_file)):
                for actual, expected in zip(our_file.spectrum(index), their_file.getspectrum(index), strict=True):
                    np.testing.assert_array_equal(actual, expected)
    for name in ("unit_nanometre", "iontof_sparse"):
        assert ImzML(paths[name]).pixel_size == pytest.approx((4.40625, 4.40625))
    with pytest.raises(InputError, match="unequal numbers"):
        open_spectra(paths["cc"])


def remove_term(accession):
    return rf'<cvParam[^>]*"{accession}"[^>]*>', ""


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ([remove_term("IMS:1000080")], "no UUID"),
        ([remove_term("IMS:1000030")], "is continuous"),
        ([remove_term("MS:1000576")], "not compressed"),
        ([("MS:1000576", "MS:1000574")], "not compressed"),
        ([remove_term("MS:1000521")], "no dtype"),
        ([("MS:1000521", "MS:1000523")], "which are float32"),
        ([('(<cvParam[^>]*"MS:1000523"[^>]*>)', r'\1<cvParam accession="MS:1000521"/>')], "float32 and float64"),
        ([remove_term("IMS:1000103")], "does not declare the length"),
        ([('encoded length" value="160"', 'encoded length" value="7"')], "declared sizes"),
        ([remove_term("MS:1000515")], "no array type term"),
        ([('SHA-1" value=".', 'SHA-1" value="x')], "SHA1 checksum"),
        ([('pixels x" value="4"', 'pixels x" value="2"')], "outside its declared size"),
        ([('List count="6"', 'List count="9"')], "declares 9"),
        ([remove_term("IMS:1000104")], None),
        ([('name="position x" (value="\\d")', r"\1 name='µ'")], None),
        ([('x" value="4"', 'x" value="4.0"')], None),
        ([("</spectrum>", "</spectrum >")], None),
        ([("(?s)(<spectrum id=.spectrum=3.*?</spectrum>)", r"<!-- \1\1\1 -->\1")], None),
    ],
)
def test_recoverable_header_error_logs_warning(tmp_path, caplog, changes, warning):
    path, spectra = write_test_file(tmp_path)
    edit_xml(path, *changes)
    assert_contains_spectra(ImzML(path), spectra)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("(?s)<spectrum id=.spectrum=4.*", ""), "truncated or not XML"),
        (("(?s).+", ""), "truncated or not XML"),
        (("(?s)<spectrum id.*</spectrum>", ""), "no spectra"),
        (("mzML", "svg"), "not an imzML file"),
        (("<mzML", '<!DOCTYPE mzML [<!ENTITY a "b">]><mzML'), "entities"),
        (("MS:1000576", "MS:1002312"), "only zlib"),
        (remove_term("IMS:1000051"), "no position y"),
        (remove_term("IMS:1000102"), "no external offset"),
        (('x" value="3"', 'x" value="2.5"'), "spectrum 5 has '2.5'"),
        (('array length" value="40"', 'array length" value="99999999999"'), "the limit"),
        (('offset" value="16"', 'offset" value="-5"'), "offset before"),
        (remove_term("MS:1000519"), "dtype"),
    ],
)
def test_unrecoverable_header_error_is_rejected(tmp_path, change, cause):
    path, _ = write_test_file(tmp_path, dtypes=("f8", "i4"))
    edit_xml(path, change)
    with pytest.raises(InputError, match=rf"a\.imzML: .*{cause}"):
        ImzML(path)


@pytest.mark.parametrize("compress", [True, False])
def test_invalid_ibd_error_names_file(tmp_path, compress):
    path, _ = write_test_file(tmp_path, compress=compress)
    ibd = path.with_suffix(".ibd")
    original = ibd.read_bytes()
    for content, cause in [
        (original[:-1], "truncated"),
        (original[:400], "truncated"),
        (b"", "truncated"),
        (b"x" + original[1:], "UUID"),
    ]:
        ibd.write_bytes(content)
        with pytest.raises(InputError, match=rf"a\.ibd: .*{cause}"):
            ImzML(path)
    if compress:
        ibd.write_bytes(original[:-9] + bytes(9))
        with pytest.raises(InputError, match="spectrum 6 is corrupt"):
            ImzML(path).spectrum(-1)
    ibd.unlink()
    with pytest.raises(InputError, match=r"a\.ibd: no such file"):
        ImzML(path)


@pytest.mark.parametrize("wrapped", [False, True])
def test_offsets_above_4_gb_are_read(tmp_path, wrapped):
    path, spectra = write_test_file(tmp_path)
    content, step = path.with_suffix(".ibd").read_bytes(), 2**30
    with path.with_suffix(".ibd").open("rb+") as file:  # sparse, so it uses no disk space
        for index in range(1, 6):
            offset = 336 + 160 * index
            file.seek(index * step)
            file.write(content[offset : offset + 160])
            declared = (index * step + 2**31) % 2**32 - 2**31 if wrapped else index * step
            edit_xml(path, (f'offset" value="{offset}"', f'offset" value="{declared}"'))
    assert_contains_spectra(ImzML(path), spectra)


@pytest.mark.parametrize("seed", range(3))
def test_pattern_matching_agrees_with_expat(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    coordinates = rng.integers(-3, 2000, (60, 3))
    path, spectra = write_test_file(tmp_path, coordinates=coordinates, continuous=False)
    head, *blocks = path.read_text().replace("</spectrumList>\n</run>\n</mzML>\n", "").split("<spectrum ")
    formats = [
        str,
        lambda text: text.replace('"', "'"),
        lambda text: text.replace("<scan>", '<scan><userParam value="1"/>'),
    ]
    order = rng.permutation(60)
    body = "".join("<spectrum " + formats[rng.integers(3)](blocks[index]) for index in order)
    path.write_text(head + body + "</spectrumList></run></mzML>")
    for patterns, block_bytes in [(8, 2**20), (8, 5000), (8, 300), (0, 2**20)]:
        monkeypatch.setattr(imzml_index, "MAX_PATTERNS", patterns)
        monkeypatch.setattr(imzml_index, "BLOCK_BYTES", block_bytes)
        assert_contains_spectra(ImzML(path), [spectra[index] for index in order], coordinates[order])


def test_load_image_returns_spectral_cube(tmp_path):
    path, spectra = write_test_file(tmp_path, pixel_size=50)
    cube = LoadImage(ImzMLReader(), ensure_channel_first=True)(path)
    assert cube.shape == (40, 3, 4)
    np.testing.assert_array_equal(cube[:, 2, 3], spectra[5][1])
    assert (cube.meta["measured"].sum(), cube[:, 1].sum(), cube.affine[0, 0]) == (6, 0, pytest.approx(0.05))
    path, spectra = write_test_file(tmp_path, "b.imzML", continuous=False)
    cube = LoadImage(ImzMLReader(MassAxis(90, 210, 13, needed=(100, 200))))(path)
    assert cube.sum() == pytest.approx(sum(intensities.sum() for _, intensities in spectra))


@pytest.mark.parametrize("seed", range(3))
def test_corrupt_header_is_read_or_raises_input_error(tmp_path, seed):
    rng, (path, _) = np.random.default_rng(seed), write_test_file(tmp_path, continuous=seed == 0, compress=seed == 1)
    text = path.read_text()
    values = list(re.finditer(r'(?<=value=")[^"]*', text))
    for value in rng.choice(np.array(values, object), 40):
        other = rng.choice(["", "-1", "0", "1", "99999999999999999", "1e400", "nan", "x"])
        path.write_text(text[: value.start()] + other + text[value.end() :])
        try:
            assert len(list(ImzML(path))) == len(COORDINATES)
        except InputError as error:
            assert re.search(r"a\.(imzML|ibd): ", str(error))
