import json
import shutil
import sys

import monai.bundle
import pytest
import torch
from monai.data import load_net_with_metadata

from monai_ext.bundle import (
    export_bundle,
    find_bundle,
    list_bundles,
    load_network,
    open_workflow,
    publish_bundle,
    read_metadata,
    verify_bundle,
)
from monai_ext.bundle.export import create_example_input, get_export_restriction
from monai_ext.data import InputError
from monai_ext.networks import TissueClassifier

STAIN = "he_stain_gan"
EXPORTABLE = [name for name in list_bundles() if not get_export_restriction(name)]
WITH_WEIGHTS = [name for name, root in list_bundles().items() if (root / "models/model.pt").exists()]


def copy_with_weights(name, directory):
    root = shutil.copytree(find_bundle(name), directory / name)
    if name not in WITH_WEIGHTS:
        (root / "models").mkdir(exist_ok=True)
        network = open_workflow(name, "inference").parser.get_parsed_content("network_def")
        torch.save(network.state_dict(), root / "models/model.pt")
    return root


def test_torchscript_and_pt2_match_network_without_onnxruntime(tmp_path, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "requires the package onnxruntime" in command("export", STAIN, "--format", "onnx", code=1)
    for file_format in ("torchscript", "pt2"):
        assert "Wrote" in command("export", STAIN, "--format", file_format)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{STAIN}.pt2", f"{STAIN}.ts"]

    image = torch.randn(1, 1, 124, 39)
    expected = load_network(STAIN)(image).detach()
    scripted, metadata, configs = load_net_with_metadata(f"{STAIN}.ts", more_extra_files=["inference.json"])
    assert metadata["name"] == read_metadata(STAIN)["name"]
    assert "network_def" in json.loads(configs["inference.json"])
    for actual in (scripted(image), torch.export.load(f"{STAIN}.pt2").module()(image)):
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="exists already"):
        export_bundle(STAIN, "torchscript")
    assert export_bundle(STAIN, "torchscript", "exports/bare").path.name == "bare.ts"
    assert export_bundle(STAIN, "torchscript", "exports").path.as_posix() == f"exports/{STAIN}.ts"


def test_onnx_output_matches_network(command):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert "Wrote" in command("export", STAIN, "--format", "onnx")
    image = torch.randn(1, 1, 124, 39)
    actual = onnxruntime.InferenceSession(f"{STAIN}.onnx").run(["pred"], {"image": image.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(actual), load_network(STAIN)(image).detach(), atol=1e-5, rtol=0)


def test_verify_and_publish_need_neither_onnxruntime_nor_torchscript(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delattr(torch.jit, "script")
    monkeypatch.setattr("monai_ext.bundle.verify._check_schema", lambda root: None)
    outcomes = verify_bundle(STAIN)
    assert outcomes.pop("TorchScript").startswith("skipped")
    assert set(outcomes.values()) == {"ok"}
    assert "models/model.pt" in publish_bundle(STAIN, "lab/model", dry_run=True).files
    with pytest.raises(InputError, match="has no TorchScript"):
        export_bundle(STAIN, "torchscript", tmp_path)


def test_mismatching_export_is_deleted(tmp_path, monkeypatch):
    forward = TissueClassifier.forward
    monkeypatch.setattr(
        TissueClassifier, "forward", lambda self, gray: forward(self, gray) + 0.01 * torch.compiler.is_exporting()
    )
    with pytest.raises(InputError, match="differs from the original"):
        export_bundle(STAIN, "pt2", tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_example_input_evaluates_shape_expressions():
    image = {"spatial_shape": ["2 ** p * n", "*", 5], "num_channels": 1, "value_range": [0, 1]}
    assert create_example_input(image, (2, 67, 75, 43)).shape == (2, 1, 24, 75, 5)


def test_export_errors_state_the_cause(tmp_path):
    with pytest.raises(InputError, match="has no weights"):
        export_bundle("lesion_2d_segmentation", "onnx", tmp_path / "model.onnx")
    with pytest.raises(InputError, match="did you mean 'onnx'"):
        export_bundle(STAIN, "onx")
    for name in set(list_bundles()) - set(EXPORTABLE):
        with pytest.raises(InputError, match=r"cannot be exported\. \w+"):
            export_bundle(name, "onnx")


@pytest.mark.parametrize("name", WITH_WEIGHTS)
@pytest.mark.parametrize("workflow", ["train", "inference"])
def test_monai_load_returns_shipped_weights(name, workflow):
    root = find_bundle(name)
    network = monai.bundle.load(name, bundle_dir=root.parent, workflow_type=workflow, device="cpu")
    torch.testing.assert_close(network.state_dict(), torch.load(root / "models/model.pt"), rtol=0, atol=0)


def test_verify_reports_errors_of_plain_monai_bundle(tmp_path, monkeypatch):
    monkeypatch.setattr("monai_ext.bundle.verify._check_schema", lambda root: "skipped")
    root = tmp_path / "plain"
    monai.bundle.init_bundle(root, network=monai.networks.nets.UNet(2, 1, 2, (4, 8), (2,)))
    outcomes = verify_bundle(root)
    assert outcomes["files"] == "ok"
    assert outcomes["name and changelog"] == "failed: the metadata has no name"
    assert "evaluate config" not in outcomes


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTABLE)
@pytest.mark.parametrize("file_format", ["torchscript", "onnx", "pt2"])
def test_every_network_exports(name, file_format, tmp_path):
    if file_format == "onnx":
        pytest.importorskip("onnxruntime")
    root = copy_with_weights(name, tmp_path)
    path, difference = export_bundle(root, file_format)
    assert path.parent == root / "models"
    assert difference < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTABLE)
def test_monai_verify_and_onnx_export_work_with_defaults(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    root = copy_with_weights(name, tmp_path)
    files = {"meta_file": f"{root}/configs/metadata.json", "config_file": f"{root}/configs/inference.json"}
    monai.bundle.verify_net_in_out("network_def", **files)
    monai.bundle.onnx_export("network_def", f"{root}/model.onnx", f"{root}/models/model.pt", **files)
    session = onnxruntime.InferenceSession(root / "model.onnx")
    image = torch.rand(session.get_inputs()[0].shape)
    actual = session.run(None, {session.get_inputs()[0].name: image.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(actual), load_network(root)(image).detach(), atol=1e-4, rtol=1e-4)
