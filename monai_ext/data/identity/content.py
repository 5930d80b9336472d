"""Identify a case by its decoded content, so that a converted copy is recognized."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.data.readers.scans import Scan, read_case_scan
from monai_ext.data.readers.slide_features import is_feature_file, read_slide_features
from monai_ext.data.readers.slides.lookup import is_slide, open_slide
from monai_ext.data.readers.spectra.source import TEXT_EXTENSIONS, is_imzml, open_spectra, sample_indices
from monai_ext.data.readers.teeth.lookup import MESH_EXTENSIONS, read_mesh
from monai_ext.ops.points.triangles import find_first_occurrences
from monai_ext.ops.signatures import (
    compute_feature_signature,
    compute_image_signature,
    compute_point_signature,
    compute_spectra_signature,
)
from monai_ext.utils.paths import split_extension

# The arguments of `find_similar_signatures` for each type. Only 2D images and slides are compressed lossily.
SIGNATURE_TYPES = {
    "signature_2d": {"max_distance": 48, "dimension_count": 2},
    "signature_3d": {"max_distance": 30, "dimension_count": 3},
    "signature": {"max_distance": 30},
}
CONTENT_KEYS = ("content", "is_blank", *SIGNATURE_TYPES)
SAMPLED_SPECTRA = 16
OVERVIEW_SIDE = 1024


def identify_content(case: Mapping[str, Any]) -> dict[str, Any]:
    """Read `case`, and return those of the `CONTENT_KEYS` that apply to it."""
    path = Path(case["image"])
    extension = split_extension(path)[1]
    if extension in MESH_EXTENSIONS:
        vertices = read_mesh(path).vertices
        is_first = find_first_occurrences(vertices) == np.arange(len(vertices))  # duplicates vary by format
        identity = {"signature": compute_point_signature(vertices[is_first])}
    elif is_imzml(path) or extension in TEXT_EXTENSIONS:
        source = open_spectra(path)
        indices = np.lexsort(source.coordinates.T)[sample_indices(len(source), SAMPLED_SPECTRA)]
        identity = {"signature": compute_spectra_signature(source.spectrum(index)[1] for index in indices.tolist())}
    elif is_feature_file(path):
        features = read_slide_features(path)
        identity = {"signature": compute_feature_signature(features.features)}
        if features.thumbnail is not None:  # it matches the slide, and its features from other encoders
            identity["signature_2d"] = compute_image_signature(features.thumbnail)
    elif case.get("is_slide") or is_slide(path):
        with open_slide(path) as slide:
            identity = {"signature_2d": compute_image_signature(slide.overview(OVERVIEW_SIDE)[0])}
    else:
        return identify_scan(read_case_scan(case))
    return {key: value for key, value in identity.items() if value}


def identify_scan(scan: Scan) -> dict[str, Any]:
    """Return the exact ``content`` digest of `scan`, and its signature, or ``is_blank`` if it has one color."""
    identity: dict[str, Any] = {"content": compute_content_digest(scan)}
    if signature := compute_image_signature(scan.values):
        identity[f"signature_{sum(length > 1 for length in scan.values.shape[1:])}d"] = signature
    elif all(channel.min() == channel.max() for channel in scan.values):
        identity["is_blank"] = True
    return identity


def compute_content_digest(scan: Scan) -> str:
    """Hash the values of `scan`, invariant to their order and so to the file format, dtype and axis order."""
    values, sums = scan.values[: scan.channels].ravel("K"), np.zeros(2, np.uint64)
    for chunk in np.array_split(values, 1 + len(values) // 2**16):
        bits = (chunk.astype(np.float32) + 0).view(np.uint32).astype(np.uint64)  # + 0 normalizes -0.0 to 0.0
        sums += np.array([bits.sum(), bits @ bits])
    return hashlib.sha256(repr((len(values), sums.tolist())).encode()).hexdigest()[:24]
