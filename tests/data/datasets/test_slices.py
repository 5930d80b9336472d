import numpy as np
import pytest
import torch
from monai.transforms import Compose

from monai_ext.data import SliceDataset
from monai_ext.inferers import SlicewiseInferer
from monai_ext.transforms import LoadScand, LoadScanMaskd
from tests.data.segmentation_cases import write_ct_cases


def test_dataset_contains_all_slices_and_upweights_lesions(tmp_path):
    ct_cases = write_ct_cases(tmp_path)
    dataset = SliceDataset(ct_cases, Compose([LoadScand("image"), LoadScanMaskd("label")]))
    items = [dataset[index] for index in range(len(dataset))]
    assert [int(item["label"].sum()) for item in items] == [100, 0, 0, 0, 0, 0, 100, 100, 100, 100, 0, 0]
    assert all(torch.equal(item["image"], item["label"] * 1000 - 900) for item in items)
    np.testing.assert_allclose(dataset.weights[[0, 6, 7, 8, 9]], [0.25, 0.125, 0.125, 0.125, 0.125])
    assert dataset.weights.sum() == pytest.approx(1)


def test_training_and_inference_use_same_neighbor_slices(tmp_path):
    ct_cases = write_ct_cases(tmp_path)
    load, network_inputs = Compose([LoadScand("image"), LoadScanMaskd("label")]), []
    dataset = SliceDataset(ct_cases[1:], load, context=True)
    SlicewiseInferer(context=True)(
        load(ct_cases[1])["image"][None], lambda batch: network_inputs.append(batch) or batch
    )
    assert torch.equal(network_inputs[0], torch.stack([dataset[index]["image"] for index in range(6)]))
    assert network_inputs[0][2:, :, 25, 25].tolist() == [[100] * 3, [100, -900, 100], [-900, -900, 100], [-900] * 3]
