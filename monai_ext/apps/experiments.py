"""The experiments of the two theses, as variants of the built-in bundles."""

from pathlib import Path
from typing import Any

from monai_ext.bundle import Experiment, Variant
from monai_ext.bundle.location import format_suggestion
from monai_ext.data import InputError
from monai_ext.networks import dilations_for_field

__all__ = ["find_experiment", "list_experiments"]

RECEPTIVE_FIELDS = (200, 273, 447, 765, 1039, 2275, 6115)


def list_experiments() -> dict[str, Experiment]:
    """Return the built-in experiments by name."""
    return (
        _define_spectra_experiments()
        | _define_image_experiments()
        | _define_needle_experiments()
        | _define_teeth_experiments()
    )


def find_experiment(name: str) -> Experiment:
    """Return the built-in experiment `name`, or read it from the JSON file `name`."""
    experiments = list_experiments()
    if name in experiments:
        return experiments[name]
    if Path(name).suffix == ".json":
        return Experiment.read_file(name)
    raise InputError(f"there is no experiment '{name}'{format_suggestion(name, experiments)}")


def _vary_network(preset: str | None, **arguments: Any) -> Variant:
    return Variant(preset, {f"network_def#{name}": value for name, value in arguments.items()})


def _define_spectra_experiments() -> dict[str, Experiment]:
    def define_experiment(title: str, variants: dict[str, Variant], folds: int | None = 4) -> Experiment:
        return Experiment("msi_tumor_classification", variants, title, ("balanced_accuracy", "f1", "auc"), folds)

    def vary_lstm(**arguments: Any) -> Variant:
        return _vary_network("bilstm", **{"dense": None, "layers": 1, "bidirectional": False} | arguments)

    fields = {
        f"field_{field}": _vary_network("dilationnet1", dilations=dilations_for_field(field, strided_conv=1))
        for field in RECEPTIVE_FIELDS
    }
    models = {name: Variant(name) for name in ("pca_lda", "isotopenet", "dilationnet1", "dilationnet2", "bilstm")}
    regularization: dict[str, Any] = {"batch_norm": True, "dropout": 0.5}
    lstm_variants = {
        "baseline": vary_lstm(),
        **{f"units_{count}": vary_lstm(hidden=count) for count in (10, 20, 50, 200, 500, 1000)},
        **{f"layers_{count}": vary_lstm(layers=count) for count in (2, 3, 4)},
        **{f"merge_{mode}": vary_lstm(bidirectional=True, merge=mode) for mode in ("concat", "average", "sum")},
        "layers_2+batch_norm": vary_lstm(layers=2, batch_norm=True),
        "layers_2+dropout": vary_lstm(layers=2, dropout=0.5),
        "l1": vary_lstm(dense=100),
        **{
            f"augmentation_{factor}": Variant("bilstm", {**vary_lstm().settings, "fancy_pca": 1 - 1 / factor})
            for factor in (2, 3, 4)
        },
        "batch_norm+dropout": vary_lstm(**regularization),
        "l1+batch_norm+dropout": vary_lstm(dense=100, **regularization),
        "layers_2+l1+batch_norm+dropout": vary_lstm(layers=2, dense=100, **regularization),
    }
    return {
        "spectra_local_layer": define_experiment(
            "IsotopeNet with a locally connected or a convolutional layer",
            {"locally_connected": Variant("isotopenet"), "convolutional": _vary_network("isotopenet", local="shared")},
        ),
        "spectra_dilation": define_experiment(
            "The receptive field of DilationNet",
            {"no_dilation": _vary_network("dilationnet1", dilations=None), **fields},
            folds=None,
        ),
        "spectra_lstm": define_experiment("The architecture of the LSTM", lstm_variants),
        "spectra_models": define_experiment(
            "PCA-LDA, the convolutional networks and the BiLSTM",
            {"plain_pca_lda": _vary_network("pca_lda", components=100, peak_width=None), **models}
            | {"default": Variant("default")},
        ),
    }


def _define_image_experiments() -> dict[str, Experiment]:
    lesion_variants = {name: Variant(name) for name in ("unet", "dense_unet")}
    lesion_variants |= {"no_dilation": _vary_network("paper", dilations=[]), "paper": Variant("paper")}
    salient_variants = {"plain": Variant("plain")} | {
        name: Variant("paper", {"use_contour": use_contour, "run_choices": {}})
        for name, use_contour in (("paper", False), ("paper+contour", True))
    }
    crf_scores = [
        f"{score}_{variant}" for score in ("froc", "dice", "kappa") for variant in ("with_crf", "without_crf")
    ]
    return {
        "metastasis_crf": Experiment(
            "lymph_node_metastasis_wsi",
            {"paper": Variant("paper"), "default": Variant("default")},
            "Metastasis detection with and without the CRF",
            (*crf_scores, "auc"),
        ),
        "lesion_architectures": Experiment(
            "lesion_2d_segmentation",
            lesion_variants,
            "Dense blocks, dilation and the active contour on lesions",
            ("dice_without_contour", "dice_with_contour"),
        ),
        "salient_architectures": Experiment(
            "salient_object_segmentation",
            salient_variants,
            "Dense blocks with dilation, and the active contour, on salient objects",
            ("f1", "mae", "auc"),
        ),
    }


def _define_needle_experiments() -> dict[str, Experiment]:
    scores = "network_f1", "network_recall", "network_precision", "f1", "found"
    filter_variants = {
        "shared": Variant("paper"),
        "independent": _vary_network("paper", shared=False),
        "gabor": Variant("gabor", bundle="needle_us_fcn"),
    }
    fcn_variants = {name: Variant(name) for name in ("paper", "default")}
    return {
        "needle_filters": Experiment(
            "needle_us_triplanar", filter_variants, "Shared, independent and Gabor filters", scores, folds=5
        ),
        "needle_fcn": Experiment("needle_us_fcn", fcn_variants, "Semantic segmentation of needles", scores, folds=5),
    }


def _define_teeth_experiments() -> dict[str, Experiment]:
    def define_ablation(title: str, **variants: Variant) -> Experiment:
        scores = "tooth_iou", "miou", "precision", "recall", "box_ap_25", "box_ap_50"
        return Experiment("teeth_instance_segmentation", variants, title, scores)

    # The backbone of the preset "paper" has arguments that PointNet lacks.
    pointnet: dict[str, Any] = {"backbone#_target_": "monai_ext.networks.PointNet"}
    # Table 5.1 compares two samples of equal size. A very wide fovea samples uniformly.
    uniform: dict[str, Any] = {"sigma": 1000.0, "floor": 0.0, "weighted_loss": True, "adversary": False}
    pointcnn = uniform | {"backbone#batch_norm": False}
    semantic_variants = {
        "pointcnn": Variant(None, pointcnn),
        "pointnet": Variant("default", uniform | pointnet),
        "fovea": Variant(None, pointcnn | {"sigma": 9.8}),
        "adversary": Variant(None, pointcnn | {"adversary": True}),
        "fovea+adversary": Variant(None, pointcnn | {"sigma": 9.8, "adversary": True}),
    }
    scores = "miou", "tooth_iou", "precision", "recall"
    return {
        "teeth_semantic": Experiment(
            "teeth_semantic_segmentation", semantic_variants, "Foveation and the adversary", scores
        ),
        "teeth_models": Experiment(
            "teeth_instance_segmentation",
            {"semantic": Variant(bundle="teeth_semantic_segmentation"), "mask_mcnet": Variant()},
            "The semantic model and Mask-MCNet",
            (*scores, "box_ap_25", "box_ap_50"),
        ),
        "teeth_backbone": define_ablation(
            "The backbone of Mask-MCNet", pointcnn=Variant(), pointnet=Variant("default", pointnet)
        ),
        "teeth_geometry": define_ablation(
            "The local surface geometry of Mask-MCNet",
            mesh_normals=Variant(),
            pca_normals=Variant(None, {"normals": "pca"}),
            covariance=Variant(None, {"geometry": "covariance"}),
            none=Variant(None, {"geometry": "none"}),
        ),
        "teeth_coupling": define_ablation(
            "The coupling of Mask-MCNet's backbone and grid",
            monte_carlo=Variant(),
            max_pool=Variant(None, {"coupling": "max_pool"}),
        ),
    }
