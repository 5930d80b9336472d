"""A reader of a truncated or corrupt file either succeeds or raises an `InputError` that names the file."""

import contextlib
import gzip
import json
import tracemalloc

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from monai_ext.bundle.weights import load_tensors
from monai_ext.data import InputError, open_slide, read_cases, read_scan
from monai_ext.data.readers.slides.polygons import read_outlines
from monai_ext.phantoms import histology_phantom, volume_phantom, write_slide_phantoms
from monai_ext.transforms import MacenkoNormalize

IMAGE_FILES = ["a.png", "a.jpg", "a.bmp", "a.gif", "a.webp", "a.tif"]
HEADER_BYTES = 360


def read_first_tile(path):
    with open_slide(path, "openslide") as slide:
        slide.read((0, 0), (256, 256))


READERS = {
    **dict.fromkeys([*IMAGE_FILES, "stack.tif", "a.nii", "a.nii.gz", "a.nrrd", "a.mha"], read_scan),
    "patient_000_node_0.tif": read_first_tile,
    "patient_000_node_0.xml": read_outlines,
    "a.geojson": read_outlines,
    "cases.csv": lambda path: read_cases(path, labels=None),
    "reference.json": MacenkoNormalize,
    "model.pt": load_tensors,
}


@pytest.fixture(scope="module")
def sample_dir(tmp_path_factory):
    sample_dir, volume = tmp_path_factory.mktemp("samples"), volume_phantom((4, 4, 4))[0]
    write_slide_phantoms(sample_dir, patients=3)
    for name in IMAGE_FILES:
        Image.fromarray(np.moveaxis(histology_phantom(32).image, 0, -1)).save(sample_dir / name)
    tifffile.imwrite(sample_dir / "stack.tif", volume, compression="zlib")
    for name in ("a.nii", "a.nii.gz"):
        nibabel.Nifti1Image(volume, np.eye(4)).to_filename(sample_dir / name)
    for name in ("a.nrrd", "a.mha"):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(volume), sample_dir / name)
    square = {"type": "Polygon", "coordinates": [[[0, 0], [90, 0], [90, 90], [0, 90], [0, 0]]]}
    (sample_dir / "a.geojson").write_text(json.dumps([{"type": "Feature", "geometry": square, "properties": {}}]))
    MacenkoNormalize().reference.save(sample_dir / "reference.json")
    torch.save({"weight": torch.zeros(3)}, sample_dir / "model.pt")
    return sample_dir


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    kept_fraction=st.sampled_from([1.0, 1.0, 0.999, 0.5, 0.01, 0.0]),
    byte_changes=st.dictionaries(st.integers(0, HEADER_BYTES), st.sampled_from(b"\0\x7f\xff9-"), max_size=3),
)
def test_corrupt_file_is_decoded_or_rejected_with_its_name(sample_dir, name, kept_fraction, byte_changes):
    content = bytearray((sample_dir / name).read_bytes())
    for position, value in byte_changes.items():
        content[position % len(content)] = value
    (path := sample_dir / f"corrupt_{name}").write_bytes(content[: int(kept_fraction * len(content))])
    try:
        READERS[name](path)
    except InputError as error:
        assert path.name in str(error)
        assert kept_fraction < 1 or byte_changes
    else:
        assert kept_fraction > 0.01


VOXELS = np.random.default_rng(0).integers(99, size=(20, 30, 40), dtype=np.int16)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mha", "a.mhd", "a.nrrd", "a.nhdr", "a.png"])
def test_bit_flip_in_compressed_mask_never_changes_values_silently(tmp_path, name):
    mask = (VOXELS > 96).astype(np.uint8).reshape((120, 200) if name == "a.png" else VOXELS.shape)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(mask), tmp_path / name, useCompression=True)
    expected = read_scan(tmp_path / name).values
    assert expected.sum() == mask.sum()
    data_path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    content = data_path.read_bytes()
    for offset in range(len(content) // 2, len(content), 13):
        data_path.write_bytes(content[:offset] + bytes([content[offset] ^ 16]) + content[offset + 1 :])
        with contextlib.suppress(InputError):
            np.testing.assert_array_equal(read_scan(tmp_path / name).values, expected)


@pytest.mark.parametrize("options", [{"imagej": True}, {"compression": "zlib"}, {"bigtiff": True, "byteorder": ">"}])
def test_truncated_tiff_stack_is_rejected(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", VOXELS, metadata={"axes": "ZYX"}, **options)
    assert read_scan(path).values.shape == (1, 40, 30, 20)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"a.tif: file is truncated"):
        read_scan(path)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.tif"])
@pytest.mark.parametrize(("length", "message"), [(1200, "truncated"), (30_000, r"2\^31")])
def test_oversized_header_is_rejected_without_allocation(tmp_path, name, length, message):
    path = tmp_path / name
    if name == "a.tif":
        tifffile.imwrite(path, VOXELS[0].astype(float), metadata=None)
        with tifffile.TiffFile(path, mode="r+b") as file:
            for tag in ("ImageWidth", "ImageLength"):
                file.pages[0].tags[tag].overwrite(30 * length)
    else:
        header = nibabel.Nifti1Header()
        header.set_data_shape((length,) * 3)
        with nibabel.openers.Opener(path, "wb") as file:
            header.write_to(file)
    tracemalloc.start()
    with pytest.raises(InputError, match=message):
        read_scan(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_valid_gzip_stream_with_missing_voxels_is_rejected(tmp_path):
    content = nibabel.Nifti1Image(VOXELS, np.eye(4)).to_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(content[:-2]))
    with pytest.raises(InputError, match=r"a.nii.gz: voxel data is truncated.*48000 bytes, got 47998"):
        read_scan(tmp_path / "a.nii.gz")


def test_nifti_with_wrong_gzip_checksum_is_rejected(tmp_path):
    content = gzip.compress(nibabel.Nifti1Image(VOXELS, np.eye(4)).to_bytes() + bytes(2**21))
    (tmp_path / "a.nii.gz").write_bytes(content[:-8] + bytes(4) + content[-4:])
    with pytest.raises(InputError, match=r"a.nii.gz: voxel data is truncated or corrupt.*CRC"):
        read_scan(tmp_path / "a.nii.gz")


@pytest.mark.parametrize("dimension_count", [93, 0, -3])
def test_metaimage_with_invalid_dimension_count_is_rejected(tmp_path, dimension_count):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOXELS), path := tmp_path / "a.mha")
    path.write_bytes(path.read_bytes().replace(b"NDims = 3", b"NDims = %d" % dimension_count))
    with pytest.raises(InputError, match=f"a.mha: NDims must be from 1 to 10, got {dimension_count}"):
        read_scan(path)
