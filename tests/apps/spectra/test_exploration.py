import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import adjusted_rand_score

from monai_ext.apps import PeakMatrix, segment_peak_matrix, summarize_section
from monai_ext.data import InputError, read_ion_intensities, read_spectra_cases, to_pixel_map, write_imzml

COORDINATES = np.argwhere(np.ones((16, 12)))[1:] + 1
IS_RIGHT = COORDINATES[:, 0] > 10
PEAKS = np.geomspace(510, 590, 24)
MZ = np.linspace(500, 600, 2500)


def write_two_regions(path, centroid=False, noise=0.1, ppm=0.0, coordinates=COORDINATES):
    """Write a section whose first three peaks are three times as high on the right. Return the spectra."""
    rng = np.random.default_rng(0)
    heights = rng.lognormal(5, noise, (len(coordinates), len(PEAKS)))
    heights[IS_RIGHT, :3] *= 3
    centers = PEAKS * (1 + 1e-6 * ppm)
    if centroid:
        spectra = [(centers * rng.normal(1, 3e-6, len(PEAKS)), row) for row in heights]
    else:
        spectra = [(MZ, row) for row in rng.poisson(5 + heights @ np.exp(-0.5 * ((MZ - centers[:, None]) / 0.06) ** 2))]
    write_imzml(path, spectra, coordinates, not centroid, centroid)
    return spectra


@pytest.mark.parametrize("centroid", [False, True])
def test_ion_images_match_pyimzml(tmp_path, centroid):
    parser = pytest.importorskip("pyimzml.ImzMLParser")
    spectra = write_two_regions(path := tmp_path / "a.imzML", centroid)
    images = to_pixel_map(read_ion_intensities(path, PEAKS[:2], dalton=0.1), COORDINATES)
    with parser.ImzMLParser(str(path)) as file:
        expected = [parser.getionimage(file, mz, 0.1) for mz in PEAKS[:2]]
    np.testing.assert_allclose(np.nan_to_num(images), expected, rtol=1e-6)
    summary, values = summarize_section(path), np.array([intensities for _, intensities in spectra])
    np.testing.assert_allclose(summary.total_ion_counts, values.sum(1), rtol=1e-5)
    assert summary.mean[summary.mz < 511].sum() == pytest.approx(values[:, spectra[0][0] < 511].sum(1).mean(), 1e-5)


def test_images_command_writes_maps_and_keeps_existing_files(command, tmp_path):
    spectra = write_two_regions(tmp_path / "a.imzML")
    command("msi", "images", "a.imzML", "-o", "out", "--mz", 510, "--ppm", 200)
    expected = sum(spectra[-1][1][np.abs(MZ - 510) <= 0.102])
    assert tifffile.imread("out/a_mz_510.tif")[0, -1, -1] == expected
    assert tifffile.imread("out/a_tic.tif")[0, -1, -1] == spectra[-1][1].sum()
    image = np.asarray(Image.open("out/a_mz_510.png"))
    assert (image.shape, image[0, 0, 3], image[0, 1, 3]) == ((12, 16, 4), 0, 255)
    np.testing.assert_allclose(pd.read_csv("out/a_mean.csv").intensity, np.mean([row for _, row in spectra], 0))
    assert "exists already" in command("msi", "images", "a.imzML", "-o", "out", code=1)
    assert "the nearest is 600" in command("msi", "images", "a.imzML", "-o", "new", "--mz", 700, code=1)


@pytest.mark.parametrize("centroid", [False, True])
def test_segments_are_shared_by_shifted_sections_and_can_be_trained_on(command, tmp_path, centroid):
    write_two_regions(tmp_path / "north.imzML", centroid, ppm=-200)
    write_two_regions(tmp_path / "south.imzML", centroid, ppm=200)
    assert "segment_2: 144 pixels" in command("msi", "segment", "north.imzML", "south.imzML", "-k", 2, "-o", "out")
    cases = read_spectra_cases("out/cases.csv")
    assert [case["pixel_labels"].tolist() for case in cases] == [[f"segment_{1 + side}" for side in IS_RIGHT]] * 2
    assert np.asarray(Image.open("out/south_segments.png"))[0].tolist() == [0] + [1] * 9 + [2] * 6
    ions = pd.read_csv("out/ions.csv").query("segment == 'segment_2'")
    np.testing.assert_allclose(sorted(ions.mz[:3]), PEAKS[:3], rtol=30e-6)


def test_neighborhood_improves_noisy_segments(tmp_path):
    write_two_regions(tmp_path / "a.imzML", centroid=True, noise=0.7)
    matrix = PeakMatrix(tmp_path / "a.imzML")
    plain, spatial = (
        adjusted_rand_score(IS_RIGHT, segment_peak_matrix(matrix, 2, radius).segments) for radius in (0, 1)
    )
    assert spatial > max(0.9, plain + 0.2)
    with pytest.raises(InputError, match="2 to 64 segments"):
        segment_peak_matrix(matrix, 1)


def test_exported_anndata_has_peaks_and_coordinates(command, tmp_path):
    anndata = pytest.importorskip("anndata")
    heights = np.array([row for _, row in write_two_regions(tmp_path / "a.imzML", centroid=True)])
    command("msi", "export", "a.imzML", "-o", "a.h5ad")
    actual = anndata.read_h5ad("a.h5ad")
    np.testing.assert_allclose(actual.var.mz, PEAKS, rtol=12e-6)
    np.testing.assert_array_equal(actual.obsm["spatial"], COORDINATES)
    np.testing.assert_allclose(actual.X / actual.X.sum(1, keepdims=True), heights / heights.sum(1, keepdims=True), 1e-4)
    assert actual.obs.iloc[0, :4].tolist() == ["a", 1, 2, 1]
