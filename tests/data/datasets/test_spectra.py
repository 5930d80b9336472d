import numpy as np
import torch

from monai_ext.data import (
    MassAxis,
    SpectrumDataset,
    read_spectra_cases,
    write_imzml,
)
from monai_ext.transforms import LoadSpectrad, RandSpectrumJitter
from tests.data.spectra_files import COORDINATES, MZ, write_text


def test_dataset_is_balanced_and_independent_of_cache_size(tmp_path):
    write_imzml(tmp_path / "a.imzML", [(MZ, np.full(len(MZ), height % 12)) for height in range(1, 13)], COORDINATES)
    rows = [f"{x},{y},{'ab'[x > 1]},{'pq'[y > 1]}\n" for x, y in COORDINATES.tolist()]
    cases = read_spectra_cases(write_text(tmp_path / "t.csv", "x,y,label,Case ID\n" + "".join(rows)))
    load = LoadSpectrad("image", MassAxis(100, 400, 200, 0.5), labels=["a", "b"])
    cached, partially_cached, lazy = (SpectrumDataset(cases, load, cache_gb=size * 800e-9) for size in (99, 5, 0))
    assert len(cached) == len(partially_cached) == len(lazy) == 11
    expected = cached.batch(range(11))
    jittered = RandSpectrumJitter().set_random_state(0)(expected["image"].flip(0))
    for dataset in (cached, partially_cached, lazy):
        torch.testing.assert_close(dataset.batch(range(11)), expected)
        dataset.jitter = RandSpectrumJitter().set_random_state(0)
        torch.testing.assert_close(dataset.batch(range(10, -1, -1))["image"], jittered)
    assert torch.equal(expected["label"], (expected["image"][:, 0, 0] > 3).long())
    np.testing.assert_allclose(np.bincount(2 * cached.labels + cached.patients, cached.weights), 0.5)
    assert len(cached.sample(5 * 200)["label"]) == 5
