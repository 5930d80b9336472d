import csv

import nibabel
import numpy as np
import pytest
import torch
from ignite.engine import Engine
from PIL import Image

from monai_ext.data import InputError
from monai_ext.handlers import VolumeTable
from monai_ext.transforms import LoadScan
from tests.data.slicer_files import write_nrrd

PLAN = {"classes": ["background", "liver", "=tumor"], "label_values": [17, 53]}
VOXELS = np.zeros((4, 5, 2), np.uint8)


def make_item(name, path, liver_count=10):
    image = LoadScan()(path)
    pred = torch.zeros(image.shape, dtype=torch.uint8)
    pred.view(-1)[:liver_count], pred.view(-1)[-1] = 1, 2
    return {"name": name, "image": image, "pred": pred}


def run_job(table, items):
    engine = Engine(lambda _, item: table(item))
    table.attach(engine)
    engine.run(items)


def read_rows(directory):
    with (directory / "volumes.csv").open(newline="") as file:
        return [list(row.values()) for row in csv.DictReader(file)]


def write_nifti(path, voxels, unit):
    image = nibabel.Nifti1Image(voxels, np.array([[0, -20, 0, 0], [10, 0, 5, 0], [0, 0, 30, 0], [0, 0, 0, 1]]))
    image.header.set_xyzt_units(unit)
    image.to_filename(path)
    return path


def test_sizes_are_in_physical_units_only_where_the_spacing_is_known(tmp_path):
    Image.fromarray(VOXELS[..., 0]).save(tmp_path / "e.png")
    nibabel.Nifti1Image(VOXELS, None).to_filename(tmp_path / "d.nii")
    paths = [
        write_nifti(tmp_path / "a.nii", VOXELS, "mm"),
        write_nifti(tmp_path / "b.nii", VOXELS, "micron"),
        write_nifti(tmp_path / "c.nii", VOXELS[..., 0], "mm"),
        tmp_path / "d.nii",
        tmp_path / "e.png",
    ]
    run_job(VolumeTable(tmp_path, PLAN), [make_item(path.stem, path) for path in paths])
    rows = read_rows(tmp_path)
    assert rows[1] == ["a", "'=tumor", "53", "1", "6.0", ""]
    assert [row[3:] for row in rows[::2]] == [
        ["10", "60.0", ""],
        ["10", "6e-08", ""],
        ["10", "", "2000.0"],
        ["10", "", ""],
        ["10", "", ""],
    ]


def test_interrupted_job_loses_no_row_and_repeated_input_replaces_its_rows(tmp_path):
    path = write_nrrd(tmp_path / "image.nrrd", VOXELS)
    plan = PLAN | {"regions": [{"name": "liver", "classes": [1, 2]}]}
    run_job(VolumeTable(tmp_path, plan), [make_item("-a", path, 1), make_item("b", path, 2)])
    VolumeTable(tmp_path, plan)(make_item("-a", path, 3))
    with next(tmp_path.glob(".volumes/*")).open("a") as journal:
        journal.write('[{"name": "trunc')
    VolumeTable(tmp_path, plan).recover()
    assert [row[:4] for row in read_rows(tmp_path)[2::3]] == [
        ["'-a", "liver (with nested classes)", "17 53", "4"],
        ["b", "liver (with nested classes)", "17 53", "3"],
    ]
    assert not (tmp_path / ".volumes").exists()


def test_foreign_table_is_not_overwritten(tmp_path):
    (tmp_path / "volumes.csv").write_text("patient,size\n")
    with pytest.raises(InputError, match=r"volumes.csv: exists, but has no column 'name'"):
        run_job(VolumeTable(tmp_path, PLAN), [{}])
