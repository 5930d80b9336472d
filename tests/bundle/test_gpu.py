"""Each bundle's networks, inferer and training on a GPU, against the CPU. Transforms have their own checklist."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from monai_ext.bundle import (
    evaluate_bundle,
    list_bundles,
    list_presets,
    load_network,
    open_workflow,
    read_metadata,
    train_bundle,
    write_demo_data,
)
from monai_ext.bundle.export import create_example_input, get_export_restriction
from monai_ext.bundle.running import list_preset_files
from monai_ext.inferers import SlideHeatmapInferer
from monai_ext.networks import ActiveContourLayer, DenseCRF

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")]
GPU = "cuda"
EXPORTABLE_BUNDLES = [name for name in list_bundles() if not get_export_restriction(name)]


@pytest.fixture(autouse=True)
def _use_full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@torch.no_grad()
def assert_matches_cpu(module, *inputs):
    expected = tree_leaves(module.eval()(*inputs))
    actual = tree_leaves(module.to(GPU)(*(tensor.to(GPU) for tensor in inputs)))
    assert all(tensor.device.type == GPU for tensor in actual)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3, check_device=False)


@pytest.mark.parametrize(
    ("name", "preset"), [(n, p) for n in EXPORTABLE_BUNDLES for p in ["default", *list_presets(n)]]
)
def test_network_output_matches_cpu(name, preset):
    parser = open_workflow(name, "inference", overlays=list_preset_files(name, preset)).parser
    network, image = (
        parser.get_parsed_content("network_def"),
        read_metadata(name)["network_data_format"]["inputs"]["image"],
    )
    if name == "lymph_node_metastasis_wsi":
        image["spatial_shape"] = [network.patch_size] * 2
    assert_matches_cpu(network, create_example_input(image, (2, 48, 64, 32)))


@pytest.mark.parametrize("layer", [ActiveContourLayer, DenseCRF])
def test_refinement_layer_matches_cpu(layer):
    image = torch.nn.functional.interpolate(torch.rand(1, 1, 6, 6), size=48, mode="bilinear")
    assert_matches_cpu(layer(), (8 * image - 4).sigmoid(), image)


def test_slide_heatmap_matches_cpu(tmp_path):
    slide = write_demo_data("lymph_node_metastasis_wsi", tmp_path, patients=3).with_name("patient_000_node_0.tif")
    network, inferer = load_network("lymph_node_metastasis_wsi"), SlideHeatmapInferer(0.97)
    np.testing.assert_allclose(inferer(slide, network).tumor, inferer(slide, network.to(GPU)).tumor, atol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"cuda_graph": True, "num_workers": None}], ids=["default", "graph_workers"])
@pytest.mark.parametrize("name", list_bundles())
def test_run_trained_on_gpu_scores_equally_on_both_devices(name, settings, tmp_path):
    data = write_demo_data(name, tmp_path / "data", patients=6)
    short = {"minutes": None, "epochs": 2, "steps_per_epoch": 50, "device": GPU, **settings}
    train_bundle(name, data, tmp_path / "run", settings=read_metadata(name)["monai_ext"]["demo"]["settings"] | short)
    assert all(tensor.is_cpu for tensor in torch.load(tmp_path / "run/models/model.pt").values())
    on_gpu, on_cpu = (
        evaluate_bundle(tmp_path / "run", data, tmp_path / str(index), {"device": device})["scores"]
        for index, device in enumerate((GPU, "cpu"))
    )
    headline = next(iter(on_cpu))
    assert on_gpu[headline] == pytest.approx(on_cpu[headline], abs=0.02)
