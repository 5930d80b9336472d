import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from monai_ext.data import JawLabels, Mesh, measure_jaw, read_jaw_labels, read_mesh
from monai_ext.ops.teeth.arch import compute_arc_positions, evaluate_arch_curve
from monai_ext.phantoms import arch_phantom
from monai_ext.phantoms.teeth import WIDTHS

MESH, LABELS = arch_phantom("lower", spacing=0.25, crowding=0, posed=False)
# The phantom's first random numbers determine its true sizes.
RNG = np.random.default_rng(0)
TOOTH_SCALE, ARCH_SCALE = RNG.uniform(0.93, 1.07), RNG.uniform(0.93, 1.05)
TRUE_WIDTHS = WIDTHS[0] * TOOTH_SCALE * RNG.uniform(0.95, 1.05, 8)
TRUE_CENTERS = evaluate_arch_curve(compute_arc_positions(TRUE_WIDTHS)) * [ARCH_SCALE, 1]


def get_vectors(teeth, name):
    return np.array([[tooth[f"{name}_{axis}"] for axis in "xyz"] for tooth in teeth])


@pytest.mark.parametrize(("scale", "winding"), [(1, 1), (10, -1)])
def test_measurements_match_phantom_in_any_pose_and_unit(scale, winding):
    rotation, translation = Rotation.from_rotvec([1, 2, 0.5]), np.array([30, -200, 5])
    mesh = Mesh((rotation.apply(MESH.vertices) + translation) / scale, MESH.faces[:, ::winding].copy())
    result = measure_jaw(mesh, JawLabels(LABELS, "lower"), scale)
    teeth, numbers = result.teeth, np.array([tooth["fdi"] for tooth in result.teeth])
    assert numbers.tolist() == [*range(37, 30, -1), *range(41, 48)]
    assert [(tooth["universal"], tooth["palmer"]) for tooth in teeth[::13]] == [(18, "LL7"), (31, "LR7")]
    np.testing.assert_allclose([tooth["width_mm"] for tooth in teeth], TRUE_WIDTHS[numbers % 10 - 1], atol=0.25)
    heights = [np.ptp(MESH.vertices[number == LABELS, 2]) for number in numbers]
    assert np.median(np.abs([tooth["height_mm"] for tooth in teeth] - np.array(heights))) < 0.3
    centroids = rotation.inv().apply(get_vectors(teeth, "centroid") * scale - translation)
    np.testing.assert_allclose(centroids[:, :2], TRUE_CENTERS[1:15], atol=0.15)

    mesial, buccal, occlusal = (
        rotation.inv().apply(get_vectors(teeth, name)) for name in ("mesial", "buccal", "occlusal")
    )
    chords = (TRUE_CENTERS[2:] - TRUE_CENTERS[:-2]) * np.where(numbers < 40, 1, -1)[:, None]
    assert ((mesial[:, :2] * chords).sum(1) / np.linalg.norm(chords, axis=1)).min() > 0.98
    assert (buccal[:, :2] * TRUE_CENTERS[1:15]).sum(1).min() > 0
    assert occlusal[:, 2].min() > 0.99
    expected = [2 * TRUE_CENTERS[10, 0], 2 * TRUE_CENTERS[13, 0], TRUE_CENTERS[8, 1] - TRUE_CENTERS[13, 1]]
    assert list(result.arch.values()) == pytest.approx(expected, abs=0.4)


def test_half_arch_has_tooth_widths_but_no_arch_width():
    result = measure_jaw(MESH, JawLabels(np.where(LABELS > 43, LABELS, 0), "lower"))
    np.testing.assert_allclose([tooth["width_mm"] for tooth in result.teeth], TRUE_WIDTHS[3:7], atol=0.25)
    assert set(result.arch.values()) == {None}
    assert measure_jaw(MESH, JawLabels(0 * LABELS, "lower")).teeth == []


def test_real_jaw_has_symmetric_widths(real_data):
    path = real_data / "dental/meshlabeler/Example_01.vtp"
    teeth = measure_jaw(read_mesh(path), read_jaw_labels(path, numbering="universal")).teeth
    widths = np.array([tooth["width_mm"] for tooth in teeth])
    assert np.median(np.abs(widths - widths[::-1])) < 0.3


def test_crown_that_the_scan_cuts_is_flagged():
    mesh, labels = arch_phantom("upper", spacing=0.8, crowding=0, posed=False)
    is_kept = (mesh.vertices[mesh.faces, 0] > mesh.vertices[labels == 11, 0].mean()).all(1)
    corners = mesh.faces[is_kept].ravel()  # unwelded, so that every edge would be a boundary without welding
    cut_mesh = Mesh(mesh.vertices[corners], np.arange(len(corners)).reshape(-1, 3))
    teeth = measure_jaw(cut_mesh, JawLabels(labels[corners], "upper")).teeth
    assert [tooth["fdi"] for tooth in teeth if tooth["touches_boundary"]] == [11]
    assert measure_jaw(mesh, JawLabels(labels, "upper")).arch_touches_boundary is False
    perforated = Mesh(mesh.vertices, np.delete(mesh.faces, np.flatnonzero((labels[mesh.faces] == 16).all(1))[:9], 0))
    assert measure_jaw(perforated, JawLabels(labels, "upper")).arch_touches_boundary
    assert measure_jaw(Mesh(mesh.vertices), JawLabels(labels, "upper")).teeth[0]["touches_boundary"] is None
