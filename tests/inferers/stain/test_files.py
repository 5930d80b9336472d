import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.data import InputError, open_slide, read_picture, write_pyramid
from monai_ext.inferers import make_normalizer, normalize_files
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import LoadRGB, MacenkoNormalize
from tests.output_files import list_outputs

TILE = histology_phantom((64, 80), lab=1).image
PIXELS = np.ascontiguousarray(np.moveaxis(TILE, 0, -1))
IMAGE = Image.fromarray(PIXELS)
ROTATION_EXIF = Image.Exif()
ROTATION_EXIF[0x0112] = 6
WRITERS = {
    "coupe é.PNG": IMAGE.save,
    "plain.bmp": IMAGE.save,
    "plain.webp": IMAGE.save,
    "palette.png": IMAGE.quantize().save,
    "palette.gif": IMAGE.save,
    "alpha.png": Image.fromarray(np.dstack([PIXELS, np.tri(64, 80, 30, np.uint8) * 255])).save,
    "rotated.JPG": lambda path: IMAGE.save(path, exif=ROTATION_EXIF),
    "uint16.png": lambda path: path.write_bytes(imagecodecs.png_encode(PIXELS.astype(np.uint16) * 257)),
    "uint16.tif": lambda path: tifffile.imwrite(path, PIXELS.astype(np.uint16) * 257),
    "float.tiff": lambda path: tifffile.imwrite(path, PIXELS / np.float32(255), photometric="rgb"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_image_keeps_name_dtype_and_orientation(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert normalize_files(MacenkoNormalize(), tmp_path / name, tmp_path / "out") == [tmp_path / "out" / name]
    result, expected = read_picture(tmp_path / "out" / name), MacenkoNormalize()(read_picture(tmp_path / name))
    assert result.dtype == expected.dtype
    assert np.abs(result.astype(float) - expected).mean() <= (2.5 if name.endswith(("JPG", "gif")) else 0)


def test_tiff_keeps_resolution_and_narrow_image_keeps_layout(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[:, :3], resolution=(20000, 20000), resolutionunit="CENTIMETER")
    with tifffile.TiffFile(*normalize_files(MacenkoNormalize(), tmp_path / "a.tif", tmp_path / "out")) as file:
        assert file.pages.first.get_resolution("MICROMETER") == (2, 2)
        assert file.pages.first.shape == (64, 3, 3)


def test_invalid_files_are_reported_and_valid_files_are_written(tmp_path):
    input_dir = tmp_path / "in"
    (input_dir / "b").mkdir(parents=True)
    for name in ("tile.png", "b/tile.png"):
        IMAGE.save(input_dir / name)
    write_pyramid(input_dir / "slide.SVS", (300, 300), lambda *_: histology_phantom(300).image)
    IMAGE.convert("L").save(input_dir / "gray.png")
    tifffile.imwrite(input_dir / "stack.tif", np.stack([PIXELS] * 5))
    (input_dir / "truncated.png").write_bytes((input_dir / "tile.png").read_bytes()[:200])
    (input_dir / "empty.svs").touch()
    (input_dir / "._tile.png").touch()
    with pytest.raises(InputError, match="the inputs: 5 ") as caught:
        normalize_files(MacenkoNormalize(), [input_dir, tmp_path / "missing.png"], tmp_path / "out")
    for name in ("gray.png", "stack.tif", "truncated.png", "empty.svs", "missing.png"):
        assert f"{name}: " in str(caught.value)
    assert list_outputs(tmp_path / "out") == ["b/tile.png", "slide.tif", "tile.png"]
    with open_slide(tmp_path / "out/slide.tif") as slide:
        assert len(slide.levels) == 2


def test_existing_output_is_rejected_unless_resuming(tmp_path):
    for name in "ab":
        IMAGE.save(tmp_path / f"{name}.png")
    (tmp_path / "list.csv").write_text("image\na.png\nb.png\n")
    normalize_files(MacenkoNormalize(), tmp_path / "a.png", tmp_path / "out")
    for output in (tmp_path, tmp_path / "out"):
        with pytest.raises(InputError, match=r"a\.png: exists already"):
            normalize_files(MacenkoNormalize(), tmp_path / "list.csv", output)
    assert np.array_equal(read_picture(tmp_path / "a.png"), TILE)
    written = normalize_files(MacenkoNormalize(), tmp_path / "list.csv", tmp_path / "out", resume=True)
    assert written == [tmp_path / "out/b.png"]


def test_unknown_method_error_lists_valid_methods():
    with pytest.raises(InputError, match="macenko, reinhard"):
        make_normalizer("macenco")


def test_load_rgb_and_normalize_files_report_same_error(tmp_path):
    IMAGE.convert("L").save(tmp_path / "gray.png")
    with pytest.raises(InputError, match=r"gray\.png: .*grayscale") as load_error:
        LoadRGB()(tmp_path / "gray.png")
    with pytest.raises(InputError) as normalize_error:
        normalize_files(MacenkoNormalize(), tmp_path / "gray.png", tmp_path / "out")
    assert str(normalize_error.value) == str(load_error.value)


def test_resume_rejects_other_input_method_and_reference(tmp_path):
    for directory, image in {"a": IMAGE, "b": IMAGE.rotate(180)}.items():
        (tmp_path / directory).mkdir()
        image.save(tmp_path / directory / "tile.png")
    normalizer, output = make_normalizer("dcgmm"), tmp_path / "out"
    normalize_files(normalizer, tmp_path / "a", output)
    for same_normalizer in (normalizer, make_normalizer("dcgmm")):
        assert normalize_files(same_normalizer, tmp_path / "a", output, resume=True) == []
    for other_normalizer, source, destination, message in [
        (normalizer, "b", output, "different input"),
        (MacenkoNormalize(), "a", output, "another model"),
        (make_normalizer("dcgmm", TILE), "a", output, "other settings"),
        (normalizer, "a", tmp_path / "a", "no record"),
    ]:
        with pytest.raises(InputError, match=message):
            normalize_files(other_normalizer, tmp_path / source, destination, resume=True)


def test_slide_without_tissue_is_rejected(tmp_path):
    write_pyramid(tmp_path / "blank.svs", (300, 300), lambda *_: np.full((3, 300, 300), 245, np.uint8))
    with pytest.raises(InputError, match=r"blank\.svs: no H&E tissue"):
        normalize_files(MacenkoNormalize(), tmp_path / "blank.svs", tmp_path / "out")
    assert list_outputs(tmp_path / "out") == []
