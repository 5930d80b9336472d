import json

import numpy as np
import pytest
import shapely
from PIL import Image

from monai_ext.data import (
    InputError,
    balanced_weights,
    read_metastasis_cases,
    sample_patches,
)
from monai_ext.phantoms import slide_phantom
from tests.slide_files import create_files, write_slide


@pytest.mark.parametrize("rule", ["centre", "share"])
def test_patches_follow_label_rule_and_exclude_background(tmp_path, rule):
    patches = sample_patches(read_metastasis_cases(create_files(tmp_path, "a.tif", "a.geojson")), 1.0, 100, 900, rule)
    y, x = np.array([patch["centre"] for patch in patches]).T
    label = np.array([patch["label"] for patch in patches])
    if rule == "centre":
        assert np.array_equal(label, (abs(y - 200) < 100) & (abs(x - 300) < 100))
    else:
        tumor_fraction = np.clip(150 - abs(y - 200), 0, 100) * np.clip(150 - abs(x - 300), 0, 100) / 100**2
        assert np.array_equal(
            label[abs(tumor_fraction - 0.2) > 0.05], tumor_fraction[abs(tumor_fraction - 0.2) > 0.05] > 0.2
        )
    assert x.max() < 600
    assert (label == 0).sum() == 900
    assert np.bincount(label, balanced_weights(patches)) == pytest.approx([1, 1])


@pytest.mark.parametrize("label_name", ["a.geojson", "a_mask.png"])
@pytest.mark.parametrize("names", [("Stroma", "Tumor"), ("Tumor", "Stroma")])
def test_nested_regions_label_patches_of_three_classes(tmp_path, label_name, names):
    classes, radii = ["normal", "stroma", "tumor"], {"Stroma": 140, "Tumor": 60}

    def compute_class(y, x):
        return sum(np.maximum(abs(y - 200), abs(x - 200)) < radius for radius in radii.values())

    write_slide(tmp_path / "a.tif", slide_phantom((400, 400)))
    if label_name.endswith(".png"):
        Image.fromarray(compute_class(*np.indices((400, 400))).astype(np.uint8)).save(tmp_path / label_name)
    else:
        features = [
            {
                "type": "Feature",
                "geometry": shapely.Point(200, 200).buffer(radii[name], cap_style="square").__geo_interface__,
                "properties": {"classification": {"name": name}},
            }
            for name in names
        ]
        (tmp_path / label_name).write_text(json.dumps({"type": "FeatureCollection", "features": features}))

    patches = sample_patches(read_metastasis_cases(tmp_path, classes=classes), 1.0, 96, 100)

    labels = np.array([patch["label"] for patch in patches])
    assert np.bincount(labels).tolist() == [100, 100, 100]
    assert (labels == compute_class(*np.array([patch["centre"] for patch in patches]).T)).mean() > 0.95


def test_balanced_weights_require_both_classes():
    with pytest.raises(InputError, match="no tumor patch"):
        balanced_weights([{"label": 0}])
