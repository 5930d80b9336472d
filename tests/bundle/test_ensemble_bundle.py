"""The output of a cross-validation is a bundle that predicts with the ensemble of its folds."""

import shutil

import numpy as np
import pytest
import tifffile

from monai_ext.bundle import (
    cross_validate,
    evaluate_bundle,
    export_bundle,
    infer_bundle,
    open_workflow,
    publish_bundle,
    read_metadata,
    train_bundle,
    verify_bundle,
    write_demo_data,
)
from monai_ext.bundle.weights import load_weights
from monai_ext.data import InputError, read_cases
from monai_ext.phantoms import write_lesion_phantoms

LESION = "lesion_2d_segmentation"
SHORT_TRAINING = {"minutes": None, "epochs": 1, "steps_per_epoch": 10, "batch_size": 2}


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory, phantoms):
    output = tmp_path_factory.mktemp("crossval")
    cross_validate(LESION, phantoms, output, folds=2, settings=SHORT_TRAINING)
    return output


def predict_probabilities(bundle, phantoms, output, **settings):
    infer_bundle(bundle, [read_cases(phantoms)[0]["image"]], output, {"probabilities": True, **settings})
    return tifffile.imread(next(output.glob("*_prob.tif")))


def test_prediction_is_the_mean_of_the_folds(ensemble, phantoms, tmp_path):
    first, second = (predict_probabilities(ensemble / f"fold_{k}", phantoms, tmp_path / str(k)) for k in (1, 2))
    assert np.abs(first - second).max() > 0.01
    np.testing.assert_allclose(
        predict_probabilities(ensemble, phantoms, tmp_path / "a"), (first + second) / 2, atol=1e-6
    )
    joined = predict_probabilities(ensemble / "fold_1", phantoms, tmp_path / "b", ensemble=[ensemble])
    np.testing.assert_allclose(joined, (2 * first + second) / 3, atol=1e-6)


def test_published_ensemble_contains_every_fold(ensemble, phantoms, tmp_path):
    assert not [outcome for outcome in verify_bundle(ensemble).values() if outcome.startswith("failed")]
    files = publish_bundle(ensemble, tmp_path / "folds.zip").files
    assert not [name for name in files if "split" in name or "validation" in name]
    shutil.unpack_archive(tmp_path / "folds.zip", tmp_path)
    expected = predict_probabilities(ensemble, phantoms, tmp_path / "a")
    np.testing.assert_array_equal(predict_probabilities(tmp_path / "folds", phantoms, tmp_path / "b"), expected)
    assert "ensemble of the 2 runs" in (tmp_path / "folds/docs/README.md").read_text()

    shutil.rmtree(tmp_path / "folds/fold_2")
    with pytest.raises(InputError, match="ensemble member 'fold_2' is not a bundle"):
        predict_probabilities(tmp_path / "folds", phantoms, tmp_path / "c")


def test_evaluation_excludes_patients_of_every_fold(ensemble, phantoms, tmp_path):
    cases = [case for case in read_cases(phantoms) if case["split"] != "test"]
    rows = "".join(f"{case['image']},{case['label']},{case['patient']}\n" for case in cases)
    (tmp_path / "cases.csv").write_text(f"image,label,patient\n{rows}")
    with pytest.raises(InputError, match="trained on all of these patients"):
        evaluate_bundle(ensemble, tmp_path / "cases.csv", tmp_path / "report")


def test_export_is_rejected_and_fine_tuning_gives_a_single_model(ensemble, phantoms, tmp_path):
    with pytest.raises(InputError, match="export the run of each fold"):
        export_bundle(ensemble, "pt2")
    with pytest.raises(InputError, match="was trained on all 4 validation patients"):
        train_bundle(ensemble, phantoms, tmp_path)
    train_bundle(ensemble, write_lesion_phantoms(tmp_path / ".data", patients=3, seed=1), tmp_path)
    assert export_bundle(tmp_path, "torchscript").difference < 1e-3


def test_existing_files_are_not_replaced_on_resume(phantoms, tmp_path):
    (tmp_path / "LICENSE").write_text("the user's")
    with pytest.raises(InputError, match="LICENSE"):
        cross_validate(LESION, phantoms, tmp_path, folds=2, settings={"resume": True})


@pytest.mark.slow
@pytest.mark.parametrize(
    "bundle",
    [
        "volume_vnet_segmentation",
        "lymph_node_metastasis_wsi",
        "msi_tumor_classification",
        "needle_us_fcn",
        "teeth_semantic_segmentation",
    ],
)
def test_evaluation_averages_the_folds_in_each_bundle(bundle, tmp_path):
    options = {"size": (4, 5), "bins": 3000} if bundle == "msi_tumor_classification" else {}
    data, output = write_demo_data(bundle, tmp_path / "data", patients=4, **options), tmp_path / "folds"
    settings = read_metadata(bundle)["monai_ext"]["demo"]["settings"] | SHORT_TRAINING | {"steps_per_epoch": 2}
    cross_validate(bundle, data, output, folds=2, settings=settings)

    def predict_first_case(root):
        workflow = open_workflow(root, "evaluate", {"dataset_dir": data, "subset": "all"})
        workflow.parser["needs_probabilities"], workflow.parser["evaluator#postprocessing"] = True, None
        workflow.initialize()
        load_weights(workflow.network_def, root)
        item = workflow.evaluator.process(workflow.evaluator.dataset.data[0])
        return item["heatmap"].tumor if "heatmap" in item else item["pred"].numpy()

    expected = (predict_first_case(output / "fold_1") + predict_first_case(output / "fold_2")) / 2
    np.testing.assert_allclose(predict_first_case(output), expected, atol=1e-5)


def test_settings_apply_to_every_fold(ensemble, phantoms, tmp_path):
    results = [
        predict_probabilities(bundle, phantoms, tmp_path / str(index), size_multiple=256)
        for index, bundle in enumerate((ensemble, ensemble / "fold_1", ensemble / "fold_2"))
    ]
    assert np.abs(results[2] - predict_probabilities(ensemble / "fold_2", phantoms, tmp_path / "plain")).max() > 1e-4
    np.testing.assert_allclose(results[0], (results[1] + results[2]) / 2, atol=1e-6)
