import numpy as np
import pytest
from PIL import Image

from monai_ext.data import InputError, read_mask, read_scan
from monai_ext.data.readers.masks import read_label
from tests.data.slicer_files import describe_segment, write_nrrd

MASK = np.zeros((24, 20, 12), np.uint8)
MASK[5:12, 4:10, 3:8] = MASK[12, 4, 3] = 1
CROP = MASK[5:13, 4:10, 3:8]
LESION = [describe_segment("lesion")]


@pytest.fixture
def scan(tmp_path):
    return read_scan(write_nrrd(tmp_path / "image.nrrd", np.zeros(MASK.shape)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.seg.nrrd"


@pytest.mark.parametrize(
    ("voxels", "origin", "directions"),
    [
        (CROP, (5, 4, 3), "(1,0,0) (0,1,0) (0,0,1)"),
        (np.pad(MASK, 2), (-2, -2, -2), "(1,0,0) (0,1,0) (0,0,1)"),
        (CROP[::-1].transpose(2, 0, 1), (12, 4, 3), "(0,0,1) (-1,0,0) (0,1,0)"),
        (np.kron(CROP, np.ones((2, 2, 2))), (4.75, 3.75, 2.75), "(0.5,0,0) (0,0.5,0) (0,0,0.5)"),
    ],
    ids=["cropped", "padded", "reoriented", "oversampled"],
)
def test_segment_is_placed_by_its_geometry(scan, path, voxels, origin, directions):
    np.testing.assert_array_equal(read_mask(write_nrrd(path, voxels, origin, LESION, directions), scan), MASK)


def test_cropped_segment_is_placed_on_2d_image(tmp_path, path):
    Image.fromarray(np.zeros((20, 24), np.uint8)).save(tmp_path / "image.png")
    write_nrrd(path, CROP[..., :1], (5, 4, 0), LESION)
    np.testing.assert_array_equal(read_mask(path, read_scan(tmp_path / "image.png")), MASK[..., 3].T)


@pytest.mark.parametrize("has_layer_fields", [True, False])
def test_overlapping_layers_become_classes_and_smaller_segment_wins(scan, path, has_layer_fields):
    layers = np.zeros((3, *MASK.shape), np.uint8)
    layers[0, 2:12, 4:12, 3:8] = layers[1, 10:18, 4:12, 3:8] = layers[2, 8:14, 10:16, 3:8] = 1
    segments = [describe_segment(name, 1, "abc".index(name)) if has_layer_fields else {"Name": name} for name in "abc"]
    expected = (layers * np.array([1, 2, 3])[:, None, None, None]).max(0)
    np.testing.assert_array_equal(read_mask(write_nrrd(path, layers, segments=segments), scan), expected)


def test_names_colors_and_undeclared_values_are_kept(scan, path):
    voxels = MASK.copy()
    voxels[0, 0, 0] = 9
    write_nrrd(path, voxels, segments=[describe_segment("Läsion: 肝", Color="1 0.2 0"), describe_segment("empty", 2)])
    assert [(part.name, part.color, part.voxel_count) for part in read_label(path, scan)] == [
        ("Läsion: 肝", (255, 51, 0), MASK.sum()),
        ("empty", None, 0),
        ("label_9", None, 1),
    ]


def test_single_voxel_placeholder_is_an_empty_mask(scan, path):
    mask = read_mask(write_nrrd(path, np.zeros((1, 1, 1)), (99, 0.5, 0), LESION), scan)
    np.testing.assert_array_equal(mask, 0 * MASK)


@pytest.mark.parametrize(
    ("origin", "fields", "message"),
    [
        ((105, 4, 3), {}, "100% of the segments' voxels lie outside"),
        ((5.5, 4, 3), {}, "offset by 0.5 voxels"),
        ((5, 4, 3), {"Layer": 2}, "segment 0 is in layer 2"),
        ((5, 4, 3), {"LabelValue": "one"}, "cannot be read as a Slicer segmentation"),
    ],
)
def test_invalid_segmentation_is_rejected(scan, path, origin, fields, message):
    with pytest.raises(InputError, match=f"image.seg.nrrd: .*{message}"):
        read_mask(write_nrrd(path, CROP, origin, [LESION[0] | fields]), scan)
