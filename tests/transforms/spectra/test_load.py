import numpy as np
import pytest

from monai_ext.data import (
    InputError,
    MassAxis,
)
from monai_ext.transforms import LoadSpectrad
from tests.data.spectra_files import COORDINATES, MZ, write_section, write_text_spectrum


def test_gap_is_rejected_and_rounded_profile_is_detected(tmp_path):
    load = LoadSpectrad("image", MassAxis(100, 400, 200, 0.5).to_dict())
    with pytest.raises(InputError, match="has no data from"):
        load({"image": write_text_spectrum(tmp_path / "gap.csv", np.delete(MZ, range(50, 120)))})
    assert load({"image": write_text_spectrum(tmp_path / "rounded.csv", np.arange(100, 401, 0.035).round(2))})[
        "image"
    ].profile


def test_peak_list_model_rejects_profile_spectra(tmp_path):
    write_section(tmp_path / "a.imzML")
    axis = MassAxis(MZ[0], MZ[-1], 100)
    assert len(LoadSpectrad("image", axis, profile=True)({"image": tmp_path / "a.imzML"})["image"]) == len(COORDINATES)
    with pytest.raises(
        InputError, match=r"a\.imzML: contains profile spectra, but the model was trained on peak lists"
    ):
        LoadSpectrad("image", axis, profile=False)({"image": tmp_path / "a.imzML"})
