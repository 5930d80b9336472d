"""Compare output files with those that a release wrote. Added files, columns and keys are allowed."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

from monai_ext.data import read_mesh


class Tolerance(NamedTuple):
    probability: float  # absolute, in a probability map
    number: float  # absolute, in a table or a JSON file
    label_fraction: float  # of the expected foreground that may change its label


# Kernels differ between CPUs in the last bits, which can move a value across a threshold.
FLOAT32 = Tolerance(probability=0.005, number=0.01, label_fraction=0.02)
# A needle is two voxels thick, so a shift of its axis by a fraction of a 0.5 mm voxel relabels 12% of it.
BFLOAT16 = Tolerance(probability=0.15, number=0.5, label_fraction=0.3)
RELATIVE_TOLERANCE = 0.01
CONFIDENCE_TOLERANCE = 0.1  # a tooth's confidence differs by 0.02 between instruction sets
MAX_GRAY_LEVEL_ERROR = 2


def assert_predictions_match(actual_directory, expected_directory, tolerance=FLOAT32, probabilities=True):
    paths = [path for path in sorted(Path(expected_directory).iterdir()) if probabilities or "_prob." not in path.name]
    assert paths
    for expected in paths:
        try:
            assert_file_matches(Path(actual_directory, expected.name), expected, tolerance)
        except AssertionError as error:
            error.add_note(f"in {expected.name}")
            raise


def assert_file_matches(actual_path, expected_path, tolerance):
    actual, expected = read_output(actual_path), read_output(expected_path)
    if expected_path.suffix == ".gz":
        np.testing.assert_allclose(nibabel.load(actual_path).affine, nibabel.load(expected_path).affine, atol=1e-4)
    if expected_path.name.endswith("_heatmap.tif"):
        actual_grid, expected_grid = (json.loads(tifffile.tiffcomment(path)) for path in (actual_path, expected_path))
        assert all(actual_grid[key] == expected_grid[key] for key in ("downsample_x", "downsample_y"))
    if expected_path.suffix == ".geojson":
        assert actual.symmetric_difference(expected).area <= tolerance.label_fraction * expected.area
    elif expected_path.suffix == ".ply":
        np.testing.assert_allclose(actual.vertices, expected.vertices, atol=1e-4)
        np.testing.assert_array_equal(actual.faces, expected.faces)
        assert_labels_match(actual.vertex_arrays["label"], expected.vertex_arrays["label"], tolerance)
    elif not isinstance(expected, np.ndarray):
        assert_values_match(actual, expected, tolerance)
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if "_pred." in expected_path.name:
            assert_labels_match(actual, expected, tolerance)
        else:
            is_image = expected.dtype == np.uint8
            atol = MAX_GRAY_LEVEL_ERROR if is_image else tolerance.probability
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=0, atol=atol)


def assert_labels_match(actual, expected, tolerance):
    assert np.shape(actual) == np.shape(expected)
    changed_count = np.count_nonzero(np.not_equal(actual, expected))
    allowed_count = tolerance.label_fraction * np.count_nonzero(expected)
    assert changed_count <= allowed_count, f"{changed_count} labels changed, expected at most {allowed_count:.0f}"


def assert_values_match(actual, expected, tolerance=FLOAT32, key="root"):
    if key == "confidence":
        tolerance = tolerance._replace(number=CONFIDENCE_TOLERANCE)
    if key in ("labels", "instances"):
        assert_labels_match(actual, expected, tolerance)
    elif isinstance(expected, dict):
        assert not expected.keys() - actual.keys(), f"{key}: missing {expected.keys() - actual.keys()}"
        for name in expected.keys() - {"format_version"}:
            assert_values_match(actual[name], expected[name], tolerance, name)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{key}: expected {len(expected)} items, got {len(actual)}"
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_values_match(actual_item, expected_item, tolerance, key)
    elif isinstance(expected, float):
        approximation = pytest.approx(expected, rel=RELATIVE_TOLERANCE, abs=tolerance.number)
        assert actual == approximation, f"{key}: expected {approximation}, got {actual}"
    else:
        assert actual == expected, f"{key}: expected {expected!r}, got {actual!r}"


def read_output(path):
    match path.suffix:
        case ".png":
            with Image.open(path) as image:
                return np.asarray(image)
        case ".tif":
            return tifffile.imread(path)
        case ".gz":
            return np.asarray(nibabel.load(path).dataobj)
        case ".npy":
            return np.load(path)
        case ".ply":
            return read_mesh(path)
        case ".json":
            return json.loads(path.read_text())
        case ".geojson":
            return shapely.union_all(shapely.get_parts(shapely.from_geojson(path.read_text())))
        case ".csv":
            rows = csv.DictReader(path.read_text().splitlines())
            return [{column: parse_cell(column, text) for column, text in row.items()} for row in rows]
    raise ValueError(f"{path}: no reader for the suffix {path.suffix!r}")


def parse_cell(column, text):
    if column == "image":  # an absolute path
        return Path(text).name
    try:
        return float(text) if "." in text else int(text)
    except ValueError:
        return text
