from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from monai_ext.bundle import infer_bundle, open_workflow, train_bundle
from monai_ext.bundle.running import list_preset_files
from monai_ext.data import find_input_error
from monai_ext.metrics import f_measure
from monai_ext.phantoms import scene_phantom, write_scene_phantoms

BUNDLE = "salient_object_segmentation"
TINY_SETTINGS = {"backbone": "test_convnext", "image_size": 64, "epochs": 1, "steps_per_epoch": 1, "batch_size": 2}


@pytest.fixture
def mock_hub(monkeypatch):
    """Mock the model hub, with all weights 0.25. Setting `is_online` to False makes downloads fail."""

    def create_model(name, pretrained=False, **options):
        model = create_real_model(name, **options)
        if pretrained and not state.is_online:
            raise ConnectionError
        for parameter in model.parameters() if pretrained else ():
            parameter.data.fill_(0.25)
        return model

    create_real_model, state = timm.create_model, SimpleNamespace(is_online=True)
    monkeypatch.setattr(timm, "create_model", create_model)
    return state


@pytest.mark.slow
def test_trained_run_segments_larger_held_out_image(tmp_path):
    case_list = write_scene_phantoms(tmp_path / "scenes", patients=150)
    settings = {"backbone": None, "image_size": 64, "epochs": 1, "steps_per_epoch": 250, "learning_rate": 0.004}
    assert train_bundle(BUNDLE, case_list, tmp_path / "run", settings=settings)["scores"]["f1"] > 0.75
    image, mask = scene_phantom((150, 110), seed=999)
    Image.fromarray(image).save(tmp_path / "new.jpg")
    infer_bundle(tmp_path / "run", [tmp_path / "new.jpg"], tmp_path / "out")
    assert f_measure(np.asarray(Image.open(tmp_path / "out/new_pred.png")) == 1, mask) > 0.75


def test_backbone_is_downloaded_only_without_init(mock_hub, tmp_path):
    case_list = write_scene_phantoms(tmp_path / "scenes", patients=6)
    train_bundle(BUNDLE, case_list, tmp_path / "first", settings=TINY_SETTINGS)
    mock_hub.is_online = False
    train_bundle(BUNDLE, case_list, tmp_path / "second", settings=TINY_SETTINGS | {"init": tmp_path / "first"})
    stem = torch.load(tmp_path / "second/models/model.pt")["encoder.backbone.stem_0.weight"]
    torch.testing.assert_close(stem, torch.full_like(stem, 0.25), atol=0.001, rtol=0)
    with pytest.raises(Exception) as error:
        train_bundle(BUNDLE, case_list, tmp_path / "third", settings=TINY_SETTINGS)
    assert "pretrained=false" in str(find_input_error(error.value))


def test_paper_augmentation_has_nine_variants_with_aligned_masks():
    parser = open_workflow(BUNDLE, "train", overlays=list_preset_files(BUNDLE, "paper")).parser
    augment = parser.get_parsed_content("augmentation").set_random_state(0)
    mask = torch.tensor(scene_phantom((64, 64))[1][None]).float()
    items = [augment({"image": mask, "label": mask}) for _ in range(80)]
    assert len({item["label"].numpy().tobytes() for item in items}) == 9
    assert min(f_measure(item["image"].numpy() > 0.5, item["label"].numpy() > 0) for item in items) > 0.95
