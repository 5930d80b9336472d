import csv
import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from monai_ext.bundle import (
    cross_validate,
    evaluate_bundle,
    infer_bundle,
    load_network,
    open_workflow,
    train_bundle,
    write_demo_data,
)
from monai_ext.data import InputError, write_csv
from monai_ext.inferers import SlideEmbedder, embed_slides
from monai_ext.inferers.slide_features import source
from tests.feature_files import write_clam_file, write_trident_file

BUNDLE = "slide_classification_mil"
CLASSES = ["adeno", "normal", "squamous"]
SHORT_TRAINING = {"epochs": 1, "steps_per_epoch": 2}


def make_bag(class_index, seed, encoder_seed=0):
    """Only the patches 5 and 6 carry the class."""
    rng = np.random.default_rng(seed)
    bag = rng.normal(size=(rng.integers(20, 30), 64)) + 2 * np.random.default_rng(encoder_seed).normal(size=64)
    bag[5:7, 8 * class_index : 8 * class_index + 8] += 4 * (class_index != 1)
    return bag


def write_cohort(directory, write_file, count):
    for index in range(count):
        write_file(directory / f"h5_files/s{index}.h5", make_bag(index % 3, 100 + index))
    rows = [
        {"case_id": f"p{index // 2}", "slide_id": f"s{index}", "label": CLASSES[index % 3]} for index in range(count)
    ]
    write_csv(directory / "table.csv", rows)
    return directory / "table.csv"


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_clam_features_give_three_classes_and_attention(tmp_path):
    settings = {"epochs": 1, "steps_per_epoch": 150, "patch_fraction": 0.75, "learning_rate": 0.003}
    results = train_bundle(BUNDLE, write_cohort(tmp_path, write_clam_file, 60), tmp_path / "run", settings=settings)
    labels, predictions = ([case[key] for case in results["cases"]] for key in ("label", "prediction"))
    probabilities = [[case[f"probability_{name}"] for name in CLASSES] for case in results["cases"]]
    assert results["scores"]["auc"] == pytest.approx(roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert results["scores"]["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predictions))
    assert results["scores"]["auc"] > 0.95

    write_clam_file(tmp_path / "new/same.h5", make_bag(2, 1))
    write_clam_file(tmp_path / "new/other.h5", make_bag(2, 1, encoder_seed=2))
    write_clam_file(tmp_path / "new/short.h5", make_bag(2, 1)[:, :32])
    Image.new("RGB", (4096, 2560), (200, 0, 0)).save(tmp_path / "same.tif")
    with pytest.raises(InputError) as error:
        inputs = [tmp_path / "new", tmp_path / "same.tif"]
        infer_bundle(tmp_path / "run", inputs, tmp_path / "out", {"slide_dir": tmp_path})
    for message in ("other.h5: the features are uncorrelated", "feature_count is 32, expected 64", "with that tool"):
        assert message in str(error.value)
    assert [row["prediction"] for row in read_rows(tmp_path / "out/predictions.csv")] == ["squamous"]
    (table,), (image,) = (list((tmp_path / "out").rglob(f"*_attention.{suffix}")) for suffix in ("csv", "png"))
    top = max(read_rows(table), key=lambda row: float(row["attention"]))
    assert (top["x"], top["size"]) == ("519", "512")
    heatmap = Image.open(image)
    assert heatmap.size == (1024, 640)
    assert heatmap.getpixel((1020, 630)) == (200, 0, 0)
    assert heatmap.getpixel((int(top["x"]) // 4 + 64, int(top["y"]) // 4 + 64))[1] > 150  # yellow over red


def test_trident_features_of_another_encoder_or_scale_are_rejected(tmp_path):
    table = write_cohort(tmp_path, write_trident_file, 12)
    train_bundle(BUNDLE, table, tmp_path / "run", settings=SHORT_TRAINING)
    write_trident_file(tmp_path / "new/a.h5", make_bag(0, 1), encoder="resnet50")
    write_trident_file(tmp_path / "new/b.h5", make_bag(0, 1), magnification=10)
    write_clam_file(tmp_path / "new/c.h5", make_bag(0, 1))
    with pytest.raises(InputError, match=r"(?s)resnet50, expected uni_v1.*mpp is 1.0, expected 0.5.*trust_features"):
        infer_bundle(tmp_path / "run", [tmp_path / "new"], tmp_path / "out")
    write_trident_file(tmp_path / "new/d.h5", make_bag(0, 2))
    infer_bundle(tmp_path / "run", [tmp_path / "new/d.h5"], tmp_path / "trusted")
    with pytest.raises(InputError, match="2 errors"):
        infer_bundle(
            tmp_path / "run", [tmp_path / "new"], tmp_path / "trusted", {"trust_features": True, "resume": True}
        )
    assert len(read_rows(tmp_path / "trusted/predictions.csv")) == 2
    shutil.copy(tmp_path / "new/a.h5", tmp_path / "h5_files/s0.h5")
    with pytest.raises(InputError, match=r"s0\.h5: does not match"):
        train_bundle(BUNDLE, table, tmp_path / "mixed", settings=SHORT_TRAINING)


@pytest.mark.slow
def test_cross_validation_embeds_once_and_needs_no_checkpoint_afterwards(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    table, run = write_demo_data(BUNDLE, tmp_path / "data", patients=6), tmp_path / "run"
    torch.save(timm.create_model("test_resnet").state_dict(), checkpoint := tmp_path / "private.pt")
    encoder, slides = {"name": "test_resnet", "weights": str(checkpoint), "input_size": 32, "mpp": 0.97}, []
    write = SlideEmbedder.write
    monkeypatch.setattr(SlideEmbedder, "write", lambda *args: slides.append(args[1]) or write(*args))
    settings = SHORT_TRAINING | {"encoder": encoder, "slide_dir": str(table.parent)}
    results = cross_validate(BUNDLE, table, run, 2, settings=settings)
    assert len(slides) == len(set(slides)) == len(results["cases"]) == 4
    assert not list(run.rglob("*.h5"))
    assert not [path for path in run.rglob("*.json") if str(tmp_path) in json.dumps(json.loads(path.read_text()))]

    (features,) = embed_slides(SlideEmbedder(encoder), slides[0], tmp_path / "features")
    write_csv(features.with_name("table.csv"), [{"slide_id": features.stem, "label": "normal"}])
    with pytest.raises(InputError, match="was trained on all of these patients"):
        evaluate_bundle(run, features.parent, tmp_path / "leaked")
    checkpoint.unlink()
    source._last_embedder.clear()
    infer_bundle(run, [slides[0], features], tmp_path / "out")
    from_slide, from_features = read_rows(tmp_path / "out/predictions.csv")
    assert from_slide["probability_tumor"] == from_features["probability_tumor"]

    torch.save(timm.create_model("test_resnet").state_dict(), checkpoint)
    source._last_embedder.clear()
    with pytest.raises(InputError, match="the encoder differs from the run's"):
        infer_bundle(run / "fold_1", slides[:1], tmp_path / "other", {"encoder_weights": str(checkpoint)})


@pytest.mark.slow
def test_encoder_setting_selects_the_metastasis_network(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    table, run = write_demo_data("lymph_node_metastasis_wsi", tmp_path / "data", patients=3), tmp_path / "run"
    model = timm.create_model("test_resnet")
    torch.save(model.state_dict(), checkpoint := tmp_path / "private.pt")
    encoder = {"name": "test_resnet", "weights": str(checkpoint), "input_size": 48, "mpp": 3.88}
    settings = SHORT_TRAINING | {"encoder": encoder, "select": False, "patches_per_class": 8, "validation_patches": 2}
    train_bundle("lymph_node_metastasis_wsi", table, run, settings=settings)
    checkpoint.unlink()
    weights = torch.load(run / "models/model.pt")
    torch.testing.assert_close(weights["encoder.backbone.model.conv1.0.weight"], model.conv1[0].weight)
    assert not [path for path in run.rglob("*.json") if "private" in path.read_text()]
    parser = open_workflow(run, "inference").parser
    assert [parser.get_parsed_content(key) for key in ("model_mpp", "patch_size")] == [3.88, 48]
    assert load_network(run).frozen
