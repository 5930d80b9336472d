"""Overfit a bundle's preset on a tiny dataset, and predict with the saved run."""

from monai_ext.bundle import infer_bundle, train_bundle


def overfit_and_infer(bundle, preset, data, inputs, directory, steps, settings=None):
    """Train `preset` on `data` for `steps`, move the run to ``directory / "run"``, and predict `inputs` with it.

    Returns the directory of the predictions, which the caller compares with the labels. `inputs` should be training
    cases, and `settings` should only reduce sizes and raise the learning rate.
    """
    settings = {"epochs": 1, "steps_per_epoch": steps, "device": "cpu", **(settings or {})}
    train_bundle(bundle, data, directory / "training", preset, settings)
    run = (directory / "training").rename(directory / "run")
    infer_bundle(run, inputs, directory / "predictions", {"device": "cpu"})
    return directory / "predictions"
