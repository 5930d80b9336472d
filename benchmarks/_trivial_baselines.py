"""Baselines without a network. Each is fitted on the training cases and returns its score on the held-out cases."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

from benchmarks.lesion_accuracy import BASELINES, score_cases
from monai_ext.data import JawLabels, SpectrumDataset
from monai_ext.data.views.teeth import compute_label_alignment
from monai_ext.metrics import overlap_scores, tooth_scores, voxel_scores
from monai_ext.ops.points.rigid import transform_points

Cases = Sequence[dict]
GetComponent = Callable[[str], object]
FLAIR_CHANNEL = 1
ATLAS_SIDE = 48


def score_nodule_threshold(train: Cases, held_out: Cases, get_component: GetComponent) -> float:
    """The central connected component above a fitted threshold."""
    return score_cases(BASELINES["threshold"](train, 0), held_out)["dice"]


def score_flair_threshold(train: Cases, held_out: Cases, get_component: GetComponent) -> float:
    """The largest connected component above a fitted threshold on the smoothed, normalized FLAIR channel."""

    def compute_mean_dice(items: Cases, threshold: float) -> float:
        scores = []
        for item in items:
            components, _ = ndimage.label(item["flair"] > threshold)
            largest = np.bincount(components.ravel(), minlength=2)[1:].argmax() + 1
            scores.append(overlap_scores(components == largest, item["mask"])["dice"])
        return float(np.mean(scores))

    def load_tumor_slices(cases: Cases) -> list[dict]:
        return [
            {"flair": ndimage.gaussian_filter(item["image"][FLAIR_CHANNEL].numpy(), 2), "mask": mask}
            for item in map(get_component("labelled_preprocessing"), cases)
            if (mask := item["label"][0].numpy() > 0).any()
        ]

    items = load_tumor_slices(train)
    threshold = max(np.arange(0, 3, 0.2), key=lambda threshold: compute_mean_dice(items, threshold))
    return compute_mean_dice(load_tumor_slices(held_out), threshold)


def score_mean_mask(train: Cases, held_out: Cases, get_component: GetComponent) -> float:
    """The mean training mask of each class, stretched to the image, above a fitted threshold. It ignores the pixels."""

    def compute_mean_dice(labels: Sequence[torch.Tensor], threshold: float) -> float:
        scores = []
        for label in labels:
            masks = functional.interpolate(atlas, label.shape[1:])[0].numpy() > threshold
            scores += [overlap_scores(mask, label[0].numpy() == index)["dice"] for index, mask in enumerate(masks, 1)]
        return float(np.mean(scores))

    load = get_component("labelled_preprocessing")
    train_labels, held_out_labels = (
        [load(case)["label"].as_subclass(torch.Tensor) for case in cases] for cases in (train, held_out)
    )
    size = [ATLAS_SIDE] * (train_labels[0].ndim - 1)
    resized = torch.cat([functional.interpolate(label[None].float(), size) for label in train_labels])
    atlas = torch.cat([(resized == index).float().mean(0) for index in range(1, int(resized.max()) + 1)])[None]
    threshold = max(np.arange(0.2, 0.6, 0.05), key=lambda threshold: compute_mean_dice(train_labels, threshold))
    return compute_mean_dice(held_out_labels, threshold)


def score_color_regression(train: Cases, held_out: Cases, get_component: GetComponent) -> float:
    """Logistic regression on the mean and the standard deviation of each color channel."""

    def read_features(cases: Cases) -> tuple[np.ndarray, list[bool]]:
        patches = (np.asarray(Image.open(case["image"])).reshape(-1, 3) for case in cases)
        return np.array([[*patch.mean(0), *patch.std(0)] for patch in patches]), [
            case["label"] == "tumor" for case in cases
        ]

    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(*read_features(train))
    features, labels = read_features(held_out)
    return roc_auc_score(labels, model.decision_function(features))


def score_nearest_mean_spectrum(train: Cases, held_out: Cases, get_component: GetComponent) -> float:
    """The class with the nearest mean spectrum, after the bundle's preprocessing."""
    fitted, scored = (SpectrumDataset(cases, get_component("load_labelled")).sample() for cases in (train, held_out))
    means = torch.cat([fitted["image"][fitted["label"] == label].mean(0) for label in fitted["label"].unique()])
    return balanced_accuracy_score(scored["label"], torch.cdist(scored["image"][:, 0], means).argmin(1))


def score_nearest_vertices(train: Cases, held_out: Cases, get_component: GetComponent) -> float:
    """The majority label of the nearest training vertices. It is given each jaw's type and pose, from the labels."""

    def load_aligned_jaw(case: dict) -> tuple[np.ndarray, JawLabels]:
        item = get_component("load_label")(case)
        return transform_points(*compute_label_alignment(item["mesh"], item["label"])).numpy(), item["label"]

    train, held_out, scores = list(map(load_aligned_jaw, train)), list(map(load_aligned_jaw, held_out)), []
    for jaw in ("lower", "upper"):
        points, numbers = zip(
            *((vertices, labels.vertices) for vertices, labels in train if labels.jaw == jaw), strict=True
        )
        model = KNeighborsClassifier(len(points)).fit(np.concatenate(points), np.concatenate(numbers))
        scores += [
            tooth_scores(vertices, labels.vertices, model.predict(vertices))["tooth_iou"]
            for vertices, labels in held_out
            if labels.jaw == jaw
        ]
    return float(np.mean(scores))


def score_echo_threshold(train: Cases, held_out: Cases, get_component: GetComponent) -> float:
    """The voxels of the smoothed, normalized volume above a fitted threshold."""

    def compute_f1_by_threshold(cases: Cases) -> np.ndarray:
        scores = []
        for item in map(get_component("labelled_preprocessing"), cases):
            if (mask := item["label"].numpy()[0] > 0).any():
                smoothed = ndimage.gaussian_filter(item["image"].numpy()[0], 1)
                scores.append([voxel_scores(smoothed > threshold, mask)["f1"] for threshold in np.arange(1.2, 4, 0.2)])
        return np.mean(scores, 0)

    return float(compute_f1_by_threshold(held_out)[compute_f1_by_threshold(train).argmax()])
