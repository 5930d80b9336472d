import gzip
import tracemalloc

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image, ImageOps

from monai_ext.data import InputError, SegmentationWriter, read_mask, read_scan
from monai_ext.transforms import LoadNeedleCase, LoadScan

VOXELS = np.random.default_rng(0).integers(100, 30000, (5, 20, 24)).astype(np.int16)
MASK = (VOXELS > 20000).astype(np.uint8)
SPACING = [1.3, 1.3, 10.0]


def get_spacing_mm(scan):
    return np.linalg.norm(scan.affine[:3, :3], axis=0) * scan.grid["mm_per_unit"]


def write_nifti(path, pixdim, sform_scales, qform_code):
    image = nibabel.Nifti1Image(VOXELS.T, None)
    image.set_qform(np.diag([-pixdim[0], -pixdim[1], pixdim[2], 1]), qform_code)
    image.header.set_sform(np.diag([-sform_scales[0], -sform_scales[1], sform_scales[2], 1]), 2)
    nibabel.Nifti1Image(VOXELS.T, None, image.header).to_filename(path)
    return path


@pytest.mark.parametrize(
    ("pixdim", "sform_scales", "qform_code"),
    [(SPACING, [1] * 3, 1), (SPACING, [1] * 3, 0), (SPACING, [0] * 3, 1), ([1] * 3, SPACING, 0)],
)
def test_placeholder_sform_or_pixdim_is_ignored(tmp_path, pixdim, sform_scales, qform_code):
    scan = read_scan(write_nifti(tmp_path / "a.nii.gz", pixdim, sform_scales, qform_code))
    np.testing.assert_allclose(scan.affine, np.diag([-1.3, -1.3, 10, 1]), atol=1e-6)


def test_unit_sform_is_kept_by_masks_and_predictions(tmp_path):
    source = nibabel.load(path := write_nifti(tmp_path / "a.nii", SPACING, [1] * 3, 1))
    nibabel.Nifti1Image(MASK.T, source.affine).to_filename(tmp_path / "mask.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii", read_scan(path)).T, MASK)
    image = LoadScan()(path)
    SegmentationWriter(tmp_path)({"name": "a", "image": image, "pred": image > 20000})
    prediction = nibabel.load(tmp_path / "a_pred.nii.gz")
    np.testing.assert_array_equal(prediction.affine, source.affine)
    np.testing.assert_array_equal(prediction.get_qform(), source.get_qform())


@pytest.mark.parametrize(
    ("fields", "scales"),
    [
        ({"space units": ["um"] * 3}, 1e-3),
        ({"space units": ["microns"] * 3}, 1e-3),
        ({"space units": ["cm"] * 3}, 10),
        ({"space units": ["nm", "nm", "um"]}, [1e-6, 1e-6, 1e-3]),
        ({"space units": ["pixel"] * 3}, 1),
        ({"units": ["meters"] * 3, "spacings": SPACING}, 1000),
    ],
)
def test_nrrd_units_are_applied(tmp_path, fields, scales):
    space = {} if "spacings" in fields else {"space": "left-posterior-superior", "space directions": np.diag(SPACING)}
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS.T, space | fields)
    np.testing.assert_allclose(get_spacing_mm(read_scan(tmp_path / "a.nrrd")), np.multiply(SPACING, scales))


def test_unknown_unit_and_missing_spacing_are_not_millimeters(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS.T, {"spacings": SPACING, "units": ["furlong"] * 3})
    with pytest.raises(InputError, match=r"a.nrrd: unknown length unit 'furlong'"):
        read_scan(tmp_path / "a.nrrd")
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS.T)
    with pytest.raises(InputError, match="voxel size is missing"):
        LoadNeedleCase()({"image": tmp_path / "a.nrrd"})


def write_metaimage(path, lines, size="24 20 5"):
    header = ["NDims = 3", "BinaryData = True", f"DimSize = {size}", "ElementType = MET_SHORT", *lines]
    path.write_bytes("\n".join([*header, "ElementDataFile = LOCAL", ""]).encode() + VOXELS.tobytes())
    return path


def test_mask_in_millimeters_aligns_with_metaimage_in_microns(tmp_path):
    scan = read_scan(write_metaimage(tmp_path / "a.mha", ["ElementSpacing = 2 2 5", "DistanceUnits = um"]))
    np.testing.assert_allclose(get_spacing_mm(scan), [0.002, 0.002, 0.005])
    for scale in (0.001, 1):  # tools that ignore the unit copy the numbers
        nibabel.Nifti1Image(MASK.T, np.diag([-2 * scale, -2 * scale, 5 * scale, 1])).to_filename(tmp_path / "mask.nii")
        np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii", scan).T, MASK)


def test_tracked_sweep_is_rejected_but_its_reconstruction_is_not(tmp_path):
    fields = {f"Seq_Frame{index:04}_ProbeToTrackerTransform": "1 0 0 0 0 1 0 0 0 0 1 0 0 0 0 1" for index in range(5)}
    lines = [
        "Kinds = domain domain list",
        "ElementSpacing = 1 1 1",
        *(f"{key} = {value}" for key, value in fields.items()),
    ]
    nrrd.write(str(tmp_path / "a.igs.nrrd"), VOXELS.T, {"kinds": ["domain", "domain", "list"], **fields})
    for path in (write_metaimage(tmp_path / "a.igs.mha", lines), tmp_path / "a.igs.nrrd"):
        with pytest.raises(InputError, match=f"{path.name}: is a sequence of tracked 2D frames"):
            LoadNeedleCase()({"image": path})
    np.testing.assert_array_equal(read_scan(write_metaimage(tmp_path / "b.mha", lines[:3])).values[0].T, VOXELS)


@pytest.mark.parametrize("encoding", ["raw", "gzip", "ascii", "mha"])
def test_truncated_file_is_rejected_before_itk_allocates(tmp_path, monkeypatch, encoding):
    if encoding == "mha":
        path = write_metaimage(tmp_path / "a.mha", [], "1200 1200 1200")
    else:
        nrrd.write(str(path := tmp_path / "a.nrrd"), VOXELS.T, {"encoding": encoding})
        np.testing.assert_array_equal(read_scan(path).values[0].T, VOXELS)
        path.write_bytes(path.read_bytes().replace(b"sizes: 24 20 5", b"sizes: 1200 1200 1200"))
    monkeypatch.delattr(SimpleITK.ImageFileReader, "Execute")
    with pytest.raises(InputError, match=f"{path.name}: voxel data is truncated: expected [13],"):
        read_scan(path)


def test_truncated_gzipped_nifti_is_rejected_without_allocation(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((300, 300, 300))
    content = gzip.compress(header.binaryblock + np.random.default_rng(0).bytes(200_000))
    (tmp_path / "a.nii.gz").write_bytes(content[:-100])
    tracemalloc.start()
    with pytest.raises(InputError, match="truncated"):
        read_scan(tmp_path / "a.nii.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"compression": "zlib"}])
def test_appended_tiff_pages_form_a_stack(tmp_path, options):
    for page in VOXELS:
        tifffile.imwrite(path := tmp_path / "a.tif", page, append=True, **options)
    np.testing.assert_array_equal(read_scan(path).values[0].T, VOXELS)
    assert SegmentationWriter(tmp_path).outputs({"name": "a", "image": path}) == [tmp_path / "a_pred.nii.gz"]


def test_tiff_thumbnail_is_ignored_but_another_image_is_not(tmp_path):
    for page in (VOXELS[0], VOXELS[0, ::4, ::4]):
        tifffile.imwrite(path := tmp_path / "a.tif", page, append=True)
    np.testing.assert_array_equal(read_scan(path).values, VOXELS[:1])
    tifffile.imwrite(path, VOXELS[1, 2:], append=True)
    with pytest.raises(InputError, match=r"a.tif: contains 2 images"):
        read_scan(path)


def test_ome_scene_must_be_selected(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as writer:
        for number, name in enumerate(("left", "right"), 1):
            sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.4, "PhysicalSizeZ": number, "PhysicalSizeZUnit": "mm"}
            writer.write(np.stack([VOXELS, VOXELS + number]), metadata={"axes": "CZYX", "Name": name, **sizes})
    with pytest.raises(InputError, match=r"a.ome.tif: contains 2 images \(1: 'left'.*2: 'right'.*set series"):
        read_scan(path)
    for selector in (2, "right"):
        scan = read_scan(path, selector)
        np.testing.assert_array_equal(scan.values, [VOXELS.T, VOXELS.T + 2])
        np.testing.assert_allclose(get_spacing_mm(scan), [0.0005, 0.0004, 2])


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
def test_imagej_z_stack_has_its_voxel_size(tmp_path, axes):
    metadata = {"axes": axes, "spacing": 3, "unit": "micron"}
    tifffile.imwrite(tmp_path / "a.tif", VOXELS, imagej=True, resolution=(2, 4), metadata=metadata)
    scan = read_scan(tmp_path / "a.tif")
    if axes == "ZYX":
        np.testing.assert_allclose(get_spacing_mm(scan), [0.0005, 0.00025, 0.003])
    assert bool(scan.grid) == (axes == "ZYX")
    nibabel.Nifti1Image(MASK.T, np.diag([-1, -1, 1, 1])).to_filename(tmp_path / "mask.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii", scan).T, MASK)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_pillow(tmp_path, orientation):
    tifffile.imwrite(path := tmp_path / "a.tif", MASK[0], extratags=[(274, "H", 1, orientation)])
    with path.open("rb") as stream:
        np.testing.assert_array_equal(read_scan(path).values[0], ImageOps.exif_transpose(Image.open(stream)))
