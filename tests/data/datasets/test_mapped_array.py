import pickle
import tempfile

import numpy as np
import pytest
import torch

from monai_ext.data.datasets.mapped_array import MappedArray


def map_values(values):
    with tempfile.TemporaryFile() as file:
        file.write(values.tobytes())
        return MappedArray(file, values.dtype)


def describe_array(batch):
    values = batch[0].values
    return values.tolist(), isinstance(values.base, np.memmap)


def test_forkserver_worker_maps_the_file_instead_of_copying_it():
    dataset = [map_values(np.arange(5, dtype=np.float16))]
    loader = torch.utils.data.DataLoader(
        dataset, num_workers=1, collate_fn=describe_array, multiprocessing_context="forkserver", timeout=120
    )
    assert list(loader) == [([0, 1, 2, 3, 4], True)]


@pytest.mark.parametrize("length", [0, 5])
def test_plain_pickle_contains_the_values(length):
    expected = np.arange(length, dtype=np.float16)
    actual = pickle.loads(pickle.dumps(map_values(expected))).values
    np.testing.assert_array_equal(actual, expected, strict=True)
