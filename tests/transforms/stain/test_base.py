import json

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from PIL import Image

from monai_ext.data import InputError
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import (
    BejnordiNormalize,
    KhanNormalize,
    MacenkoNormalize,
    ReinhardNormalize,
    StainStatistics,
    VahadaneNormalize,
)

parametrize_methods = pytest.mark.parametrize(
    "method", [MacenkoNormalize, ReinhardNormalize, VahadaneNormalize, KhanNormalize, BejnordiNormalize]
)
TILE = histology_phantom((64, 80), lab=1).image
OTHER = histology_phantom((64, 80), seed=1, lab=2).image


@parametrize_methods
@pytest.mark.parametrize(
    ("dtype", "white"),
    [("float32", 1), ("float32", 255), ("float64", 1), ("float16", 1), ("uint16", 65535), ("int64", 255)],
)
def test_dtype_and_range_are_preserved(method, dtype, white):
    result = method()((TILE * float(white) / 255).astype(dtype))
    assert result.dtype == dtype
    assert np.abs(result.astype(float) * 255 / white - method()(TILE)).max() <= 1


def test_max_value_sets_white_level():
    twelve_bits = TILE.astype(np.uint16) * 16
    with pytest.raises(InputError, match="max_value"):
        MacenkoNormalize()(twelve_bits)
    assert np.abs(MacenkoNormalize(max_value=4080)(twelve_bits) / 16 - MacenkoNormalize()(TILE)).max() < 1


def test_metadata_is_preserved():
    image = MetaTensor(torch.from_numpy(TILE), affine=torch.diag(torch.tensor([2.0, 3, 1, 1])), meta={"lab": "a"})
    result = MacenkoNormalize()(image)
    assert result.meta["lab"] == "a"
    assert torch.equal(result.affine, image.affine)


def test_read_only_views_are_accepted_and_not_aliased():
    view = np.moveaxis(np.moveaxis(TILE, 0, -1).copy(), -1, 0)[:, ::-1]
    view.flags.writeable = False
    assert np.array_equal(MacenkoNormalize()(view), MacenkoNormalize()(TILE[:, ::-1].copy()))
    blank = np.full((3, 8, 8), 250, np.uint8)
    assert not np.shares_memory(MacenkoNormalize()(blank), blank)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.moveaxis(TILE, 0, -1), "channel-last"),
        (np.moveaxis(TILE, 0, -1)[None], "channel-last"),
        (TILE[0], "grayscale"),
        (TILE[:1], "grayscale"),
        (TILE[:, :, :3], "ambiguous"),
        (TILE[:, :0], "not an RGB image"),
        ((TILE - TILE.mean()) / TILE.std(), "standardizing"),
        (TILE / 150, "max_value"),
        (TILE > 100, "torch.bool"),
        ("tile.png", "got str"),
    ],
)
def test_ambiguous_or_invalid_input_is_rejected(image, cause):
    with pytest.raises(InputError, match=cause):
        MacenkoNormalize()(image)


@parametrize_methods
def test_transparent_and_nan_pixels_are_treated_as_white(method):
    rgba, white, with_nan = np.concatenate([TILE, np.full_like(TILE[:1], 255)]), TILE.copy(), TILE / np.float32(255)
    rgba[3, :20], white[:, :20], with_nan[1, :20] = 0, 255, np.nan
    result = method()(rgba)
    assert np.array_equal(result[:3], method()(white))
    assert np.array_equal(result[3], rgba[3])
    assert np.abs(method()(with_nan) * 255 - result[:3]).max() < 1


@parametrize_methods
def test_black_and_nan_tiles_do_not_affect_batch(method):
    batch = torch.from_numpy(np.stack([TILE, TILE * 0, TILE * np.nan, OTHER]) / 255).float()
    result = method()(batch)
    assert result.isfinite().all()
    assert torch.equal(result[0], method()(batch[0]))
    assert torch.equal(result[3], method()(batch[3]))


@parametrize_methods
def test_reference_formats_are_equivalent(method, tmp_path):
    Image.fromarray(np.moveaxis(OTHER, 0, -1)).save(tmp_path / "reference.PNG")
    fitted = method(OTHER)
    fitted.reference.save(tmp_path / "reference.json")
    references = [
        str(tmp_path / "reference.PNG"),
        tmp_path / "reference.json",
        json.loads(json.dumps(fitted.reference)),
    ]
    for reference in [*references, torch.from_numpy(OTHER) / 255, method().estimate(OTHER)]:
        assert np.array_equal(method(reference)(TILE), fitted(TILE))
    assert not np.array_equal(method()(TILE), fitted(TILE))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "format_version 2"),
        ({"method": "reinhard"}, "fitted for reinhard"),
        ({"stains": [1, 2]}, "'stains'"),
        ({"max_concentrations": [1, None]}, "finite"),
    ],
)
def test_invalid_statistics_error_names_file(change, cause, tmp_path):
    StainStatistics({**MacenkoNormalize().reference, **change}).save(tmp_path / "bad.json")
    with pytest.raises(InputError, match=f"bad.json: .*{cause}"):
        MacenkoNormalize(tmp_path / "bad.json")


def test_blank_reference_is_rejected():
    with pytest.raises(InputError, match="too little"):
        MacenkoNormalize(np.full_like(TILE, 245))


@parametrize_methods
def test_shared_estimate_gives_same_result_for_crops(method):
    normalizer = method()
    source = normalizer.estimate(TILE)
    parts = [normalizer.apply(part, source) for part in np.split(TILE, 2, axis=2)]
    assert np.array_equal(np.concatenate(parts, axis=2), normalizer(TILE))


@pytest.mark.gpu
@parametrize_methods
def test_cuda_matches_cpu(method):
    result = method()(torch.from_numpy(TILE).cuda())
    assert result.is_cuda
    assert np.abs(result.cpu().numpy().astype(int) - method()(TILE)).max() <= 1
