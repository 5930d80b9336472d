import argparse
import json
import sys

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

from monai_ext.data import InputError
from monai_ext.networks import EncoderPatchNet, PatchEncoder, load_encoder, resolve_encoder
from monai_ext.networks.encoders.catalog import IMAGENET_MEAN, IMAGENET_STD

MEAN, STD = (0.7, 0.6, 0.7), (0.2, 0.25, 0.15)
# Virchow2's architecture, scaled down.
ARGUMENTS = {"depth": 1, "init_values": 0.5, "reg_tokens": 4}
LAYERS = {"mlp_layer": "SwiGLUPacked", "act_layer": "SiLU"}


def make_patches(size):
    return torch.randint(256, (2, 3, size, size), dtype=torch.uint8)


def normalize_patches(patches, mean=IMAGENET_MEAN, std=IMAGENET_STD):
    return (patches / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


@pytest.fixture
def vit(tmp_path):
    """A model, saved in timm's Hub format."""
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    model = timm.create_model("test_vit", img_size=32, **ARGUMENTS, **layers).eval()
    preprocessing = {"input_size": [3, 32, 32], "mean": MEAN, "std": STD}
    config = {"architecture": "test_vit", "model_args": ARGUMENTS, "pretrained_cfg": preprocessing}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    return model


def test_hub_model_matches_timm_and_is_rebuilt_offline(vit, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, name, revision: tmp_path / name)
    patches = make_patches(32)
    tokens = vit.forward_features(normalize_patches(patches, MEAN, STD))
    expected = {"model": tokens[:, 0], "mean": tokens[:, 5:].mean(1)}
    expected["cls_mean"] = torch.cat(list(expected.values()), 1)
    encoders = [load_encoder({"name": "hf-hub:lab/vit", "arguments": LAYERS, "pooling": key}) for key in expected]
    assert len({encoder.compute_fingerprint() for encoder in encoders}) == 3

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    for encoder, features in zip(encoders, expected.values(), strict=True):
        rebuilt = PatchEncoder(encoder.spec.to_dict()).eval()
        rebuilt.load_state_dict(encoder.state_dict())
        torch.testing.assert_close(rebuilt(patches), features, atol=1e-4, rtol=0)
    local = load_encoder({"name": tmp_path, "arguments": LAYERS})
    assert local.compute_fingerprint() == encoders[0].compute_fingerprint()
    assert str(tmp_path.parent) not in json.dumps(local.spec.to_dict())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensors: tensors,
        lambda tensors: {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in tensors.items()}},
        lambda tensors: {
            "teacher": {f"backbone.{key}": value for key, value in tensors.items()} | {"w": torch.ones(1)}
        },
    ],
)
def test_local_checkpoint_matches_timm(wrap, tmp_path):
    model, patches = timm.create_model("test_resnet", zero_init_last=False).eval(), make_patches(32)
    torch.save(wrap(model.state_dict()), tmp_path / "weights.pth")
    options = {"weights": tmp_path / "weights.pth", "input_size": 32, "mean": MEAN, "std": STD}
    expected = model.forward_features(normalize_patches(patches, MEAN, STD)).mean((2, 3))
    torch.testing.assert_close(load_encoder({"name": "test_resnet", **options})(patches), expected, atol=1e-4, rtol=0)


def test_checkpoint_must_match_and_must_hold_no_objects(vit, tmp_path):
    tensors = vit.state_dict()
    for message, content in {
        "1 tensors are missing, such as norm.bias": {key: tensors[key] for key in tensors if key != "norm.bias"},
        "unexpected, such as blocks.1.ls1.gamma": tensors | {"blocks.1.ls1.gamma": torch.ones(1)},
        "misshapen, such as norm.bias": tensors | {"norm.bias": torch.ones(1)},
        "Python object argparse.Namespace": {"model": tensors, "args": argparse.Namespace()},
    }.items():
        torch.save(content, tmp_path / "other.pt")
        with pytest.raises(InputError, match=rf"other\.pt: .*{message}"):
            load_encoder({"name": tmp_path / "other.pt", "arguments": LAYERS})


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ("resnet5O", "neither a timm name"),
        ("resnet50.no_such_tag", "no_such_tag"),
        ({"name": "resnet50", "pool": "cls"}, "no option 'pool'"),
        ({"name": "resnet50", "mean": [124, 116, 104]}, "mean must be three numbers from 0 to 1"),
        ({"name": "test_resnet", "pooling": "cls"}, "has no class token"),
        ({"name": "test_resnet", "arguments": {"width": 3}}, "cannot be built"),
    ],
)
def test_invalid_options_are_rejected(encoder, message):
    with pytest.raises(InputError, match=message):
        PatchEncoder(encoder)


def test_transformers_model_needs_the_extra_and_no_remote_code(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    with pytest.raises(InputError, match=r"monai_ext\[transformers\]"):
        PatchEncoder(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit", "auto_map": {"AutoModel": "model.Net"}}))
    with pytest.raises(InputError, match="never run"):
        resolve_encoder(tmp_path)


@pytest.mark.parametrize("frozen", [True, False])
def test_only_an_unfrozen_encoder_changes(frozen):
    network = EncoderPatchNet({"name": "test_resnet", "input_size": 32, "mpp": 1.0}, frozen).train()
    optimizer = torch.optim.AdamW(network.group_parameters(1e-3))
    fingerprint = network.encoder.compute_fingerprint()
    torch.nn.functional.cross_entropy(network(make_patches(network.patch_size)), torch.arange(2)).backward()
    optimizer.step()
    assert network.classify.weight.any()
    assert (network.encoder.compute_fingerprint() == fingerprint) == frozen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "feature_count", "million_parameters"),
    [
        ("MahmoodLab/UNI", 1024, 303),
        ("MahmoodLab/UNI2-h", 1536, 681),
        ("paige-ai/Virchow", 2560, 631),
        ("paige-ai/Virchow2", 2560, 631),
        ("bioptimus/H-optimus-0", 1536, 1135),
    ],
)
def test_pathology_encoders_have_their_published_sizes(name, feature_count, million_parameters):
    with torch.device("meta"):
        encoder = PatchEncoder(name)
    assert encoder.feature_count == feature_count
    assert sum(map(torch.numel, encoder.parameters())) / 1e6 == pytest.approx(million_parameters, rel=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["vit", "dinov2_with_registers", "resnet"])
def test_transformers_model_matches_its_library(model_type, peer_libraries, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 16}
    sizes = {"hidden_sizes": [8, 16], "depths": [1, 1]} if model_type == "resnet" else sizes
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model, patches = transformers.AutoModelForImageClassification.from_config(config).eval(), make_patches(32)
    model.save_pretrained(tmp_path)
    processor = {"image_mean": MEAN, "image_std": STD, "size": {"shortest_edge": 40}, "do_center_crop": True}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor | {"crop_size": {"height": 32}}))
    torch.save(model.state_dict(), tmp_path / "epoch_3.pt")

    hidden = model.base_model(normalize_patches(patches, MEAN, STD)).last_hidden_state
    expected = hidden.mean((2, 3)) if model_type == "resnet" else hidden[:, 0]
    encoders = [load_encoder(source) for source in (tmp_path, tmp_path / "epoch_3.pt")]
    for encoder in encoders:
        torch.testing.assert_close(encoder(patches), expected, atol=1e-4, rtol=0)
    assert encoders[0].compute_fingerprint() == encoders[1].compute_fingerprint()
    if model_type != "resnet":
        actual = load_encoder({"name": tmp_path, "pooling": "mean"})(patches)
        torch.testing.assert_close(actual, hidden[:, -4:].mean(1), atol=1e-4, rtol=0)
