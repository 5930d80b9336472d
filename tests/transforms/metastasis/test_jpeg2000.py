import io

import numpy as np
import pytest
from monai.data import MetaTensor
from PIL import Image

from monai_ext.data import InputError
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import (
    JPEG2000Compress,
    JPEG2000Compressd,
    RandJPEG2000Compressd,
)

TILE = histology_phantom(300, noise=4).image


def test_requested_ratio_is_reached_and_increases_error():
    results = [JPEG2000Compress(ratio).compress(TILE) for ratio in (1, 8, 48, 256)]
    errors = [np.abs(image - TILE.astype(int)).mean() for image, _ in results]
    assert [actual_ratio for _, actual_ratio in results] == pytest.approx([1, 8, 48, 256], rel=0.05)
    assert 0 == errors[0] < errors[1] < errors[2] < errors[3] < 25


def test_reported_ratio_matches_six_level_code_stream(monkeypatch):
    streams, original = [], Image.open
    monkeypatch.setattr(
        Image, "open", lambda stream: streams.append(stream.getvalue()) or original(io.BytesIO(streams[-1]))
    )
    item = JPEG2000Compressd("image", 256)({"image": MetaTensor(TILE[:, :64, :64])})
    assert item["image_jpeg2000_ratio"] == item["image"].meta["jpeg2000_ratio"] == 3 * 64 * 64 / len(streams[0]) < 100
    assert streams[0][streams[0].index(b"\xff\x52") + 9] == 6  # the COD marker's count of decomposition levels


def test_random_compression_reports_each_ratio():
    transform = RandJPEG2000Compressd("image", 0.6, [8, 16]).set_random_state(0)
    ratios = {round(np.log2(transform({"image": TILE[:, :96, :96]})["image_jpeg2000_ratio"])) for _ in range(20)}
    assert ratios == {0, 3, 4}


@pytest.mark.parametrize("ratio", [0.5, float("nan"), "24"])
def test_invalid_ratio_is_rejected(ratio):
    with pytest.raises(InputError, match="ratio"):
        JPEG2000Compress(ratio)
