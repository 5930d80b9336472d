"""The paper presets of the stain bundles overfit two tiles, and their saved runs normalize them."""

import numpy as np
import pytest
from PIL import Image

from monai_ext.bundle.location import read_json
from monai_ext.data import read_picture, write_csv
from monai_ext.phantoms import histology_phantom
from tests.preset_training import overfit_and_infer

NARROW = {"network_def#classifier#encoder": [[8, 8], [8], [8]], "network_def#classifier#decoder": [[8], [8]]}
SETTINGS = {
    "he_stain_dcgmm": {"network_def#classifier#pointwise": [8], "learning_rate": 0.01},
    "he_stain_gan": {"network_def#critic": [[8, 8], [8], [8], [8], [8]], "learning_rate": 0.01},
}


@pytest.mark.slow
@pytest.mark.parametrize("bundle", SETTINGS)
def test_paper_preset_overfits(bundle, tmp_path):
    images, rows = [histology_phantom(48, lab=lab).image for lab in (0, 4, 1)], []
    for index, (image, split) in enumerate(zip(images, ("train", "train", "val"), strict=True)):
        rows.append({"image": tmp_path / f"case{index}.png", "patient": index, "split": split})
        Image.fromarray(np.moveaxis(image, 0, -1)).save(rows[-1]["image"])
    write_csv(tmp_path / "cases.csv", rows)
    settings = NARROW | SETTINGS[bundle] | {"patch_size": 40, "epochs": 4}
    predictions = overfit_and_infer(bundle, "paper", tmp_path / "cases.csv", [rows[1]["image"]], tmp_path, 30, settings)
    first, *_, last = (row["loss"] for row in read_json(tmp_path / "run/training.json")["history"])
    # The first tile is the reference, and the second shows the same tissue.
    before, after = (
        np.abs(image - images[0].astype(int)).mean() for image in (images[1], read_picture(predictions / "case1.png"))
    )
    assert last < first - 0.5
    assert after < (0.7 if bundle == "he_stain_gan" else 0.2) * before  # the GAN discards the input's chroma
