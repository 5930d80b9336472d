import numpy as np
import pytest
from PIL import Image

from monai_ext.data import (
    InputError,
    MassAxis,
    SpectrumDataset,
    plan_spectra_training,
    read_spectra_cases,
    write_imzml,
)
from monai_ext.transforms import LoadSpectrad
from tests.data.spectra_files import MZ, write_section, write_text, write_text_spectrum


@pytest.mark.parametrize(("values", "classes"), [((0, 255, 255), ["0", "1"]), ((0, 1, 2), ["1", "2"])])
def test_mask_zero_is_class_only_in_binary_masks(tmp_path, values, classes):
    write_section(tmp_path / "a.imzML")
    Image.fromarray(np.repeat(np.uint8(values)[:, None], 4, 1)).save(tmp_path / "a_mask.png")
    cases = read_spectra_cases(tmp_path)
    plan = plan_spectra_training(cases, cases)
    dataset = SpectrumDataset(cases, LoadSpectrad("image", plan["axis"], labels=plan["labels"]))
    assert (plan["classes"], len(dataset)) == (classes, 12 if "0" in classes else 8)


def test_axis_is_intersection_of_mz_ranges(tmp_path):
    (
        write_text_spectrum(tmp_path / "x/a.csv"),
        write_text_spectrum(tmp_path / "y/b.csv", MZ[10:]),
        write_text_spectrum(tmp_path / "y/c.csv"),
    )
    cases = read_spectra_cases(tmp_path)
    assert MassAxis.of(plan_spectra_training(cases, cases)["axis"]).matches(MZ[10:])
    write_text_spectrum(tmp_path / "y/b.csv", MZ[:90])
    cases = read_spectra_cases(tmp_path)
    with pytest.raises(InputError, match=r"b\.csv: its m/z range"):
        plan_spectra_training(cases, cases)
    assert plan_spectra_training(cases, cases, [110, 200], 64)["axis"]["bins"] == 64


def test_shared_peak_list_defines_axis(tmp_path):
    rng = np.random.default_rng(0)
    peaks = np.sort(rng.uniform(100, 900, 60))
    write_section(tmp_path / "x/a.imzML", peaks), write_section(tmp_path / "y/b.imzML", peaks)
    cases = read_spectra_cases(tmp_path)
    plan = plan_spectra_training(cases, cases)
    assert (plan["axis"]["bins"], plan["baseline_window"], plan["peak_width"]) == (60, None, 1)
    load = LoadSpectrad("image", plan["axis"])
    write_section(tmp_path / "near.imzML", peaks * (1 + 10e-6)), write_section(tmp_path / "far.imzML", peaks + 0.5)
    assert load({"image": tmp_path / "near.imzML"})["image"].read([0]).sum() == 60
    with pytest.raises(InputError, match="of the model's 60 peaks"):
        load({"image": tmp_path / "far.imzML"})
    with pytest.raises(InputError, match=f"is missing 1 of the model's 60 peaks, such as m/z {peaks[30]:.7g}"):
        load({"image": write_section(tmp_path / "far.imzML", np.delete(peaks, 30)).path})
    # If zeros are omitted, a peak in any one pixel is sufficient.
    mz_arrays = [peaks if index == 1 else peaks[1:] for index in range(100)]
    write_imzml(tmp_path / "near.imzML", [(mz, mz) for mz in mz_arrays], np.argwhere(np.ones((10, 10))), False)
    assert len(load({"image": tmp_path / "near.imzML"})["image"]) == 100
    write_section(tmp_path / "y/b.imzML", peaks + 0.5)
    for name in ("near", "far"):
        (tmp_path / f"{name}.imzML").unlink()
    cases = read_spectra_cases(tmp_path)
    assert plan_spectra_training(cases, cases)["axis"]["power"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_unshared_peak_list_must_span_axis(tmp_path, seed):
    def write_peak_list(name, low=600, high=3000):
        return write_text_spectrum(tmp_path / name, np.sort(rng.uniform(low, high, 400)))

    rng = np.random.default_rng(seed)
    for index in range(8):
        write_peak_list(f"{index % 2}/{index}.csv")
    cases = read_spectra_cases(tmp_path)
    axis = plan_spectra_training(cases, cases)["axis"]
    assert 600 < axis["low"] < 660 < 2940 < axis["high"] < 3000
    assert axis["needed"] == pytest.approx([axis["low"], axis["high"]])
    load = LoadSpectrad("image", axis)
    assert len(load({"image": write_peak_list("alike.csv")})["image"]) == 1
    for narrower in ((680, 3000), (600, 2900)):
        with pytest.raises(InputError, match="does not cover"):
            load({"image": write_peak_list("narrow.csv", *narrower)})


@pytest.mark.parametrize(
    ("second", "classes"), [((0, 1, 1), ["0", "1"]), ((0, 255, 255), ["0", "1"]), ((0, 128, 255), ["128", "255"])]
)
def test_mask_classes_are_resolved_across_files(tmp_path, second, classes):
    for name, values in {"a": (0, 255, 255), "b": second}.items():
        write_section(tmp_path / f"{name}.imzML")
        mask = np.repeat(np.uint8(values)[:, None], 4, 1)
        mask[2, 3] = 254 if name == "a" else mask[2, 3]
        Image.fromarray(mask).save(tmp_path / f"{name}_mask.png")
    cases = read_spectra_cases(tmp_path)
    assert plan_spectra_training(cases, cases)["classes"] == classes
    cases = read_spectra_cases(write_text(tmp_path / "l.csv", "image,label\na.imzML,a_mask.png\nb.imzML,tumor\n"))
    with pytest.raises(InputError, match="numeric mask"):
        plan_spectra_training(cases, cases)
