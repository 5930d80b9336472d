import numpy as np
import pytest
import torch

from monai_ext.data import FoundTeeth, InputError, Mesh
from monai_ext.ops.teeth.arch import convert_to_tooth_indices
from monai_ext.phantoms import arch_phantom
from monai_ext.transforms import LabelVerticesd
from tests.transforms.teeth.phantom_jaw import LABELS, MESH

FACE_LABELS = np.sort(LABELS[MESH.faces], axis=1)[:, 1]


def label_vertices(mesh, labels, **options):
    return LabelVerticesd(**options)({"mesh": mesh, "pred": FoundTeeth(labels, "upper", {}, {})})["pred"].labels


def test_jaw_is_none_without_teeth_unless_overridden():
    item = {"mesh": MESH, "pred": FoundTeeth(0 * FACE_LABELS, "lower", {})}
    assert [LabelVerticesd(jaw)(item)["pred"].jaw for jaw in (None, "upper")] == [None, "upper"]


def test_duplicate_vertices_get_same_labels_as_welded():
    unwelded = Mesh(MESH.vertices[MESH.faces].reshape(-1, 3), np.arange(MESH.faces.size).reshape(-1, 3))
    np.testing.assert_array_equal(
        label_vertices(unwelded, FACE_LABELS), label_vertices(MESH, FACE_LABELS)[MESH.faces].ravel()
    )


@pytest.mark.parametrize("has_faces", [True, False])
def test_small_components_and_holes_are_relabeled(has_faces):
    mesh, clean = (MESH, FACE_LABELS) if has_faces else (Mesh(MESH.vertices), LABELS)
    positions = MESH.vertices[MESH.faces].mean(1) if has_faces else MESH.vertices
    corrupted = clean.copy()
    for number, replacement in {16: 0, 26: 11}.items():
        tooth_points = positions[clean == number]
        center = tooth_points[np.linalg.norm(tooth_points - tooth_points.mean(0), axis=1).argmin()]
        corrupted[np.linalg.norm(positions - center, axis=1) < 0.8] = replacement
    assert (label_vertices(mesh, corrupted, clean=False) != label_vertices(mesh, clean, clean=False)).any()
    np.testing.assert_array_equal(label_vertices(mesh, corrupted), label_vertices(mesh, clean))


def test_probabilities_are_decoded_for_predicted_or_given_jaw():
    one_hot = torch.nn.functional.one_hot(torch.from_numpy(convert_to_tooth_indices(FACE_LABELS)), 17).T
    item = {"mesh": MESH, "pred": torch.cat([one_hot, torch.tensor([[0.9], [100]]).expand(2, len(FACE_LABELS))])}
    result = LabelVerticesd(probabilities=True)(item)
    np.testing.assert_array_equal(result["pred"].labels, label_vertices(MESH, FACE_LABELS))
    assert (result["probabilities"].argmax(1) == convert_to_tooth_indices(result["pred"].labels)).mean() > 0.99
    assert set(LabelVerticesd("Lower")(item)["pred"].labels // 10) == {0, 3, 4}
    with pytest.raises(InputError, match="single-jaw fit score"):
        LabelVerticesd(refuse=True)(item)
    with pytest.raises(InputError, match="jaw must be"):
        LabelVerticesd("top")


@pytest.mark.parametrize("scale", [1.0, 1000.0])
def test_crease_weight_removes_a_low_confidence_hole(scale):
    logits = 20.0 * torch.nn.functional.one_hot(torch.from_numpy(convert_to_tooth_indices(FACE_LABELS)), 17).T
    is_interior = torch.from_numpy((LABELS[MESH.faces] == 16).all(1))
    logits[0, is_interior] = 20.05  # the gingiva leads by a small margin inside one tooth
    constants = torch.tensor([[1.0], [1000]]).expand(2, len(FACE_LABELS))
    mesh = Mesh(MESH.vertices / scale, MESH.faces)
    item = {"mesh": mesh, "mm_per_unit": scale, "pred": torch.cat([logits.softmax(0), constants])}
    expected = label_vertices(MESH, FACE_LABELS, clean=False)
    errors = [(LabelVerticesd(clean=False, crease_weight=w)(item)["pred"].labels != expected).sum() for w in (0, 0.7)]
    assert errors[0] > 10
    assert errors[1] == 0
    with pytest.raises(InputError, match="crease_weight must be"):
        LabelVerticesd(crease_weight=-1)


def test_ambiguous_side_is_logged_and_lowers_number_confidence(caplog):
    one_hot = torch.nn.functional.one_hot(torch.from_numpy(convert_to_tooth_indices(FACE_LABELS)), 17).T
    constants = torch.tensor([1.0, 1000, 1, 0.5, 0.5])[:, None].expand(-1, len(FACE_LABELS))
    item = {"path": "scan.ply", "mesh": MESH, "pred": torch.cat([one_hot, constants])}
    prediction = LabelVerticesd(refuse=True)(item)["pred"]
    assert (prediction.ambiguous, prediction.confidence[16], prediction.number_confidence[16]) == (("side",), 1, 0.5)
    assert "scan.ply: the shape does not determine the side; if known, set side." in caplog.text


def test_contradicted_setting_is_logged(caplog):
    one_hot = torch.nn.functional.one_hot(torch.from_numpy(convert_to_tooth_indices(FACE_LABELS)), 17).T
    constants = torch.tensor([1.0, 1000, 0.1, 0.1, 0.1, 0.1])[:, None].expand(-1, len(FACE_LABELS))
    item = {"path": "scan.ply", "mesh": MESH, "pred": torch.cat([one_hot, constants])}
    assert LabelVerticesd(refuse=True)(item)["pred"].contradicts_settings
    assert "scan.ply: the shape fits another jaw or side better than the given one" in caplog.text


def check_prediction(mesh, face_labels, numbers, fit, confidence):
    labels = np.where(np.isin(face_labels, numbers), face_labels, 0)
    prediction = FoundTeeth(labels, "upper", dict.fromkeys(numbers, confidence), {}, fit=fit)
    return LabelVerticesd(refuse=True)({"mesh": mesh, "pred": prediction})["pred"]


def test_fit_is_compared_with_the_tooth_types_and_the_area():
    assert check_prediction(MESH, FACE_LABELS, [11, 12, 21, 22], 80, 0.85).labels.any()
    with pytest.raises(InputError, match="fit score is 80 mm², expected at least 100 for 4 teeth"):
        check_prediction(MESH, FACE_LABELS, [14, 15, 16, 17], 80, 0.85)
    with pytest.raises(InputError, match=r"fit score is 80 mm², expected at least \d+ for a surface of"):
        check_prediction(MESH, FACE_LABELS, [15, 16, 17], 80, 0.6)


def test_jaws_in_occlusion_are_rejected():
    jaw, labels = arch_phantom("upper", spacing=1.5, posed=False)
    vertices = np.r_[jaw.vertices, jaw.vertices * [-1, 1, -1] + [0, 0, 7]]
    both_jaws = Mesh(vertices, np.r_[jaw.faces, jaw.faces + len(labels)])
    face_labels, numbers = np.sort(labels[jaw.faces], axis=1)[:, 1], [14, 15, 16, 17]
    assert check_prediction(jaw, face_labels, numbers, 300, 0.85).labels.any()
    with pytest.raises(InputError, match="detected teeth have an opposing surface"):
        check_prediction(both_jaws, np.r_[face_labels, 0 * face_labels], numbers, 300, 0.85)
