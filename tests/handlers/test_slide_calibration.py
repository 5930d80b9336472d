import numpy as np
import pytest
import torch
from ignite.engine import Engine

from monai_ext.handlers import SlideCalibrator
from monai_ext.networks import AttentionMIL
from tests.feature_files import write_clam_file

CLASSES = ["normal", "tumor"]


def make_cases(prefix, count):
    return [{"patient": f"{prefix}{index}", "label": CLASSES[index % 2]} for index in range(count)]


@pytest.mark.parametrize(("tumor_count", "expected"), [(10, [0, 1]), (0, [1, 1])])
def test_offsets_separate_classes_whose_logits_are_both_positive(tmp_path, tumor_count, expected):
    network, cases = AttentionMIL(1, 2).eval(), []
    network.head.myfc.weight.data, network.head.myfc.bias.data = torch.tensor([[0.0], [1.0]]), torch.zeros(2)
    for index, (label, logit) in enumerate([("normal", 2.0)] * 30 + [("Tumor", 5.0)] * tumor_count):
        cases.append({"label": label, "features": write_clam_file(tmp_path / f"{index}.h5", np.full((3, 1), logit))})
    SlideCalibrator(network, {"train": [], "val": cases}, CLASSES).attach(engine := Engine(lambda *_: None))
    engine.run([0])
    logits = network(torch.tensor([2.0, 5.0]).view(2, 1, 1))
    assert logits.argmax(1).tolist() == expected
    if tumor_count:  # the threshold is midway, whatever the prevalence
        assert logits.diff().flatten().tolist() == pytest.approx([-1.5, 1.5], abs=0.15)


@pytest.mark.parametrize(("patient_count", "withheld_count"), [(40, 8), (10, 0)])
def test_held_out_fold_is_not_used_without_select(patient_count, withheld_count):
    split = {"train": make_cases("train", patient_count), "val": make_cases("val", 10)}
    calibrator = SlideCalibrator(AttentionMIL(1, 2), split, CLASSES, select=False)
    assert len(calibrator.cases) == withheld_count
    patients = [case["patient"] for case in (*calibrator.cases, *calibrator.training_cases)]
    assert sorted(patients) == sorted(case["patient"] for case in split["train"])
