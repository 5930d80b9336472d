import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from monai_ext.data import InputError
from monai_ext.metrics import (
    pn_stage,
    read_camelyon17,
    stage_kappa,
    write_camelyon17,
)
from monai_ext.metrics.metastasis.staging import STAGES


def test_kappa_matches_sklearn_with_absent_stage():
    first, second = np.random.default_rng(0).choice(["pN0", "pN1mi", "pN2"], (2, 40))
    assert stage_kappa(first, second) == pytest.approx(
        cohen_kappa_score(first, second, labels=STAGES, weights="quadratic")
    )
    assert np.isnan(stage_kappa(["pN0"], ["pN0"]))


@pytest.mark.parametrize(
    ("nodes", "stage"),
    [
        ("negative negative", "pN0"),
        ("itc negative", "pN0(i+)"),
        ("micro " * 5, "pN1mi"),
        ("macro micro micro itc itc", "pN1"),
        ("macro micro micro micro", "pN2"),
        ("macro " * 9, "pN2"),
        ("macro " * 10, "pN3"),
    ],
)
def test_node_classes_determine_stage(nodes, stage):
    assert pn_stage(nodes.split()) == stage


def test_stages_and_csv_match_camelyon17(real_data, tmp_path):
    directory = real_data / "pathology/camelyon17-stages"
    stages, classes = read_camelyon17(directory / "stage_labels.csv")
    patients = {
        patient: {name: node_class for name, node_class in classes.items() if name.startswith(patient)}
        for patient in stages
    }
    assert len(stages) == 100
    assert {patient: pn_stage(list(nodes.values())) for patient, nodes in patients.items()} == stages
    write_camelyon17(tmp_path / "actual.csv", patients)
    assert (tmp_path / "actual.csv").read_text().split() == (directory / "stage_labels.csv").read_text().split()
    pair = [read_camelyon17(directory / f"{name}.csv")[0] for name in ("reference", "submission")]
    assert stage_kappa(*([stages[patient] for patient in pair[0]] for stages in pair)) == pytest.approx(8 / 9)


def test_invalid_stage_error_names_line(tmp_path):
    (tmp_path / "a.csv").write_text("patient,stage\np.zip,pN0\nq.zip,pN7\n")
    with pytest.raises(InputError, match="line 3"):
        read_camelyon17(tmp_path / "a.csv")
