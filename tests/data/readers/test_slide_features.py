import numpy as np
import pytest

from monai_ext.data import InputError, read_slide_features
from tests.feature_files import h5py, write_clam_file, write_trident_file

FEATURES = np.arange(30.0).reshape(10, 3)


def test_clam_and_trident_files_are_read(tmp_path):
    clam = read_slide_features(write_clam_file(tmp_path / "a.h5", FEATURES, step=448))
    trident = read_slide_features(write_trident_file(tmp_path / "b.h5", FEATURES, magnification=10))
    np.testing.assert_array_equal([clam.features, trident.features], [FEATURES, FEATURES])
    assert (clam.footprint, clam.coords[1].tolist(), clam.provenance["encoder"]) == (448, [7, 455], None)
    assert (trident.footprint, trident.slide_shape) == (1024, (4096, 8192))
    assert [trident.provenance[key] for key in ("encoder", "mpp", "patch_size")] == ["uni_v1", 1.0, 256]


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"coords": np.zeros((3, 2))}, "no dataset 'features'"),
        ({"features": np.zeros((0,))}, "no patches"),
        ({"features": np.zeros(768)}, r"shape \(patches, features\)"),
        ({"features": FEATURES * np.nan}, "NaN"),
        ({"features": FEATURES, "coords": np.zeros((9, 2))}, r"must have the shape \(10, 2\)"),
    ],
)
def test_invalid_content_is_rejected(datasets, message, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(datasets)
    with pytest.raises(InputError, match=rf"a\.h5: .*{message}"):
        read_slide_features(tmp_path / "a.h5")


def test_truncated_and_oversized_files_are_rejected(tmp_path):
    path = write_clam_file(tmp_path / "a.h5", FEATURES)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="truncated"):
        read_slide_features(path)
    with h5py.File(path, "w") as file:
        file.create_dataset("features", (10**9, 1024), "f4", chunks=True)
    with pytest.raises(InputError, match="the limit is"):
        read_slide_features(path)
