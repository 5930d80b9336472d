import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.data import (
    InputError,
    read_pixel_mask,
    read_pixel_table,
    to_pixel_map,
)
from tests.data.spectra_files import COORDINATES, TABLE, write_section, write_text


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("x,y,label\n2,1,a\n4,3,b\n1,1,\n1,2,NA\n", {}),
        ("Notes\n\nY;X;Tissue;correct\n3.0;4;b ;1\n1;2;a;1\n1;2;A;0\n", {}),
        ("2\t1\ta\n4\t3\tb", {}),
        ("x,y,label\n2,1,a,,\n# comment\nx,y,label\n\n4,3,b\n1,1\n", {}),
        ('x,y,label,note\n2,1,\u200ba,"two\nlines"\n4,3,b,\n', {}),
        ("X (px),Y (px),label\n2,1,a\n4,3,b\n", {}),
        ("x y label\n2 1 a\n4 3 b\n", {}),
        ('"x" "y" "label"\n"1" 2 1 "a"\n"2" 4 3 "b"\n', {}),
        ("x\ty\tlabel\n1\t2\t1\ta\n2\t4\t3\tb\n", {}),
        ("2\t1\tFold1\ta\n4\t3\tFold2\tb", {"label_column": 4}),
        ('"","x_values","y_values","design"\n"1",2,1,"a"\n"2",4,3,"b"\n', {}),
        ("x,y,class,My Call\n2,1,z,a\n4,3,z,b\n", {"label_column": "my call"}),
    ],
)
def test_common_table_layouts_are_parsed(tmp_path, text, options):
    actual = read_pixel_table(write_text(tmp_path / "t.csv", text), write_section(tmp_path / "a.imzML"), **options)
    assert (actual.indices.tolist(), actual.labels.tolist(), actual.patients) == ([3, 11], ["a", "b"], None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y,label\n" + "".join(f"{x},{y},a\n" for x, y in COORDINATES - 1), "table is 0-based"),
        ("x,y,label\n" + "".join(f"{y},{x},a\n" for x, y in COORDINATES), "swapped"),
        ("x,y,label\n0,0,NA\n1,1,a\n2,1,b\n", "table is 0-based"),
        ("x,y,tissue,diagnosis\n1,1,a,b\n", "set label_column"),
        ("x,y,label\n1,1,a\n50,50,b\n", "misaligned: 1 of its 2"),
        ("x,y,label\n1,1,a\n1,1,b\n", "line 3: repeats"),
        ("x,y,label\n1.5,1,a\n", "line 2: '1.5'"),
        ("Title\nx,y,label\n1,1,a\n\n1,b,a\n", "line 5: 'b'"),
        ("x,y,label,label\n1,1,a,b\n", "line 1.*'label'"),
        ("x,y,one,two\n1,1,a,b\n", "label_column"),
        ("x,y,label,patient\n1,1,a,p\n1,2,a,\n", "no patient"),
        ("x y label\n2 1 tumor tissue\n", "has 4 cells"),
        ("x,y,label\n", "no labeled pixel"),
        ('x,y,"label\n1,1,a\n2,1,b', "no labeled pixel"),
        ('x,y,label\n1,1,"a\n' + "1,2,b\n" * 50, "more than 200 characters"),
    ],
)
def test_invalid_table_error_names_file_and_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"t\.csv.*{cause}"):
        read_pixel_table(write_text(tmp_path / "t.csv", text), write_section(tmp_path / "a.imzML"))


def test_non_utf8_class_name_is_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("x,y,label\n1,1,Tumör", "cp1252")
    with pytest.raises(InputError, match=r"t\.csv: is not UTF-8"):
        read_pixel_table(tmp_path / "t.csv", write_section(tmp_path / "a.imzML"))


@pytest.mark.parametrize("seed", range(3))
def test_labels_are_independent_of_row_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    coordinates = rng.permutation(np.argwhere(rng.random((9, 7, 3)) < 0.6) + rng.integers(-2, 50, 3))
    selected = rng.integers(len(coordinates), size=80)  # with repeats
    text = "z,y,x,label,patient\n" + "".join(f"{z},{y},{x},c{x % 3},p{y}\n" for x, y, z in coordinates[selected])
    actual = read_pixel_table(
        write_text(tmp_path / "t.csv", text), write_section(tmp_path / "a.imzML", coordinates=coordinates)
    )
    assert actual.indices.tolist() == sorted(set(selected))
    assert list(zip(actual.labels, actual.patients, strict=True)) == [
        (f"c{x % 3}", f"p{y}") for x, y, _ in coordinates[actual.indices]
    ]


def test_mask_has_orientation_of_pixel_map(tmp_path):
    coordinates = COORDINATES[1:] + np.array([2, 0])
    source, values = write_section(tmp_path / "a.imzML", coordinates=coordinates), np.arange(11) % 3
    image = np.nan_to_num(to_pixel_map(values[:, None], coordinates)[0]).astype(np.uint8)
    assert image.shape == (3, 6)
    for mask in (image, image[:, 2:]):
        Image.fromarray(mask).save(tmp_path / "m.png")
        assert read_pixel_mask(tmp_path / "m.png", source).labels.tolist() == list(map(str, values))
    Image.fromarray(image.T).save(tmp_path / "m.png")
    with pytest.raises(InputError, match=r"is 3 x 6 pixels, but a\.imzML is 6 x 3"):
        read_pixel_mask(tmp_path / "m.png", source)


def test_3d_file_requires_mask_stack_or_z_column(tmp_path):
    coordinates = np.argwhere(np.ones((4, 3, 2))) + 1
    source, values = write_section(tmp_path / "a.imzML", coordinates=coordinates), np.arange(24) % 5
    tifffile.imwrite(
        tmp_path / "m.tif", to_pixel_map(values[:, None], coordinates)[0].astype(np.uint8), photometric="minisblack"
    )
    assert read_pixel_mask(tmp_path / "m.tif", source).labels.tolist() == list(map(str, values))
    assert read_pixel_table(write_text(tmp_path / "t.csv", "x,y,z,label\n1,2,2,a"), source).indices.tolist() == [3]
    with pytest.raises(InputError, match="no column z"):
        read_pixel_table(write_text(tmp_path / "t.csv", TABLE), source)


@pytest.mark.parametrize("column", ["PID", "MRN", "participant_id", "Patient No", "Case ID"])
def test_patient_column_synonyms_are_recognized(tmp_path, column):
    table = write_text(tmp_path / "t.csv", f"x,y,label,{column}\n1,1,a,1007\n2,1,a,1007.0\n3,1,b,1008\n")
    assert read_pixel_table(table, write_section(tmp_path / "a.imzML")).patients.tolist() == ["1007", "1007", "1008"]
