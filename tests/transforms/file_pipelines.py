"""Test cases for the transforms that take files or meshes instead of arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

import nibabel
import numpy as np
from PIL import Image

from monai_ext import transforms
from monai_ext.data import FoundTeeth, write_imzml, write_mesh, write_pyramid
from monai_ext.phantoms import arch_phantom, histology_phantom, lesion_phantom, maldi_phantom, speckle_phantom


@dataclass
class FilePipeline:
    write_input: Callable  # takes a directory and returns the dictionary for the first transform
    transforms: list
    get_output: Callable = itemgetter("image")  # returns an array from the last transform's dictionary


def write_scan(directory):
    item = {"image": directory / "scan.png", "label": directory / "mask.png"}
    for path, pixels in zip(item.values(), lesion_phantom((40, 56)), strict=True):
        Image.fromarray(pixels).save(path)
    return item


def write_tile(directory):
    Image.fromarray(np.moveaxis(histology_phantom(64).image, 0, -1)).save(directory / "tile.png")
    return {"image": directory / "tile.png"}


def write_slide(directory):
    write_pyramid(directory / "slide.tif", (128, 128), lambda *_: histology_phantom(128).image, quality=None)
    return {"image": directory / "slide.tif", "centre": (60, 70), "mpp": 1.0}


def write_features(directory):
    from tests.feature_files import write_clam_file  # skips the test without h5py

    return {"image": write_clam_file(directory / "slide.h5", np.eye(4))}


def write_ultrasound(directory):
    nibabel.Nifti1Image(speckle_phantom((24, 24, 24)), np.diag([0.5, 0.5, 0.5, 1])).to_filename(directory / "a.nii")
    return {"image": directory / "a.nii"}


def write_spectra(directory):
    section = maldi_phantom((4, 5))
    mz = np.linspace(100, 200, len(section.mz))
    write_imzml(directory / "a.imzML", [(mz, row) for row in section.intensities], section.coordinates)
    return {"image": directory / "a.imzML"}


def write_jaw(directory):
    write_mesh(directory / "jaw.ply", *arch_phantom("upper", spacing=0.9))
    return {"image": directory / "jaw.ply"}


def make_tooth_prediction(_directory):
    mesh, labels = arch_phantom("upper", spacing=0.9)
    return {"mesh": mesh, "pred": FoundTeeth(labels[mesh.faces[:, 0]], "upper", {})}


FILE_PIPELINES = {
    "scan": FilePipeline(
        write_scan,
        [transforms.LoadScand("image"), transforms.LoadScanMaskd("label")],
        lambda item: np.concatenate([item["image"], item["label"]]),
    ),
    "rgb": FilePipeline(write_tile, [transforms.LoadRGBd("image")]),
    "photo": FilePipeline(write_tile, [transforms.LoadPhotod("image")]),
    "slide": FilePipeline(write_slide, [transforms.LoadPatchd("image", mpp=1.0, size=32)]),
    "features": FilePipeline(write_features, [transforms.LoadSlideFeaturesd("image")]),
    "ultrasound": FilePipeline(write_ultrasound, [transforms.LoadNeedleCase()]),
    "spectra": FilePipeline(
        write_spectra,
        [transforms.LoadSpectrad("image", {"low": 100, "high": 200, "bins": 64})],
        lambda item: item["image"].read(),
    ),
    "jaw": FilePipeline(
        write_jaw,
        [
            transforms.LoadJawLabelsd(),
            transforms.LoadJawd(1.2),
            transforms.AlignJawd(),
            transforms.RandJawCropd((2, 4), 400, views=1),
        ],
        itemgetter("queries"),
    ),
    "vertices": FilePipeline(make_tooth_prediction, [transforms.LabelVerticesd()], lambda item: item["pred"].labels),
}
