"""Load and transform the labeled jaws of the public datasets."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks._harness import get_data_directory
from monai_ext.data import JawLabels, Mesh, read_jaw_labels, read_mesh, write_csv, write_mesh
from monai_ext.data.readers.teeth.label_positions import mask_misplaced_labels
from monai_ext.data.views.teeth import compute_label_alignment
from monai_ext.ops.points.rigid import transform_points
from monai_ext.ops.points.triangles import find_first_occurrences, vote_vertex_labels
from monai_ext.ops.teeth.arch import project_onto_arch

Jaw = tuple[str, Mesh, JawLabels]

POLYMTL = {str(label): number for label, number in enumerate([*range(17, 10, -1), *range(21, 28)], 1)}
TEETH3DS_COLORS = (
    "125,125,125 240,0,0 251,255,3 44,251,255 241,47,255 125,255,155 26,125,255 255,234,157 "
    "206,129,212 45,135,66 185,207,45 69,147,207 207,72,104 4,207,4 35,1,207"
)
TEETH3DS_PALETTE = dict(zip(TEETH3DS_COLORS.split(), [0, *range(11, 18), *range(21, 28)], strict=True))
TEETH3DS_SCALES = {"01F4JV8X_upper": 0.7681, "X9OQZ131_lower": 0.7119, "X9OQZ131_upper": 0.6133}


def read_validation_jaws(run: Path) -> list[Jaw]:
    """Read the 3D-IOSSeg jaws in the validation split of `run`."""
    names = [case["file"] for case in json.loads((run / "split.json").read_text())["val"]]
    jaws = (_read_jaw(get_data_directory() / "dental" / "iosseg" / name) for name in names)
    # In a partial scan, the stray labels of a tooth that is cut off would otherwise become a tooth.
    return [
        (name, mesh, mask_misplaced_labels(name, mesh, labels, keep_transposed=True)) for name, mesh, labels in jaws
    ]


def read_external_datasets() -> dict[str, list[Jaw]]:
    """Read the datasets that are not used for training, by name."""
    root = get_data_directory() / "dental"
    teeth3ds = [_read_jaw(path, palette=TEETH3DS_PALETTE) for path in sorted(root.glob("teeth3ds-16k/*.ply"))]
    for path in sorted(root.glob("teeth3ds-30k/*.mesh.json")):
        name, stored = path.name.split(".")[0], json.loads(path.read_bytes())
        vertices = np.reshape(stored["vertices"], (-1, 3)) * TEETH3DS_SCALES[name]
        mesh = Mesh(vertices, np.reshape(stored["faces"], (-1, 3)))
        teeth3ds.append((name, mesh, JawLabels(np.array(stored["labels"]), stored["jaw"])))
    return {
        "polymtl-upper": [_read_jaw(path, numbering=POLYMTL) for path in sorted(root.glob("polymtl-upper/*.vtp"))],
        "teeth3ds": teeth3ds,
        "meshlabeler": [_read_jaw(path, numbering="universal") for path in sorted(root.glob("meshlabeler/*.vtp"))],
    }


def _read_jaw(path: Path, **options: object) -> Jaw:
    return path.stem, read_mesh(path), read_jaw_labels(path, **options)


def randomize_poses(jaws: Iterable[Jaw]) -> Iterator[Jaw]:
    """Yield each of `jaws` with a random rotation and a translation of up to 200 mm."""
    rng = np.random.default_rng(0)
    for name, mesh, labels in jaws:
        vertices = Rotation.random(random_state=rng).apply(mesh.vertices) + rng.uniform(-200, 200, 3)
        yield name, Mesh(vertices, mesh.faces), labels


def subdivide_jaw(jaw: Jaw, vertex_count: int) -> Jaw:
    """Subdivide the faces of `jaw` uniformly to about `vertex_count` vertices, preserving the face labels."""
    name, mesh, labels = jaw
    segment_count = int(np.ceil(np.sqrt(2 * vertex_count / len(mesh.faces))))
    corners = [[(i, j), (i + 1, j), (i, j + 1)] for i in range(segment_count) for j in range(segment_count - i)]
    corners += [
        [(i + 1, j), (i + 1, j + 1), (i, j + 1)] for i in range(segment_count) for j in range(segment_count - i - 1)
    ]
    barycentric = np.reshape(corners, (-1, 2))
    barycentric = np.c_[segment_count - barycentric.sum(1), barycentric]
    unwelded = (
        sum(barycentric[:, k, None] * mesh.vertices[mesh.faces[:, k], None] for k in range(3)).reshape(-1, 3)
        / segment_count
    )
    kept, faces = np.unique(find_first_occurrences(unwelded), return_inverse=True)
    dense, by_face = Mesh(unwelded[kept], faces.reshape(-1, 3)), labels.faces.repeat(segment_count**2)
    return name, dense, JawLabels(vote_vertex_labels(dense.vertices, dense.faces, by_face), labels.jaw, by_face)


def crop_half_arch(jaw: Jaw, side: int, start: float = 0.0) -> Jaw:
    """Crop `jaw` to one `side` of the midline, from the arc position `start` in mm."""
    _, mesh, labels = jaw
    is_kept = side * project_onto_arch(transform_points(*compute_label_alignment(mesh, labels)).numpy())[0] > start
    # Drop the fragment of the adjacent tooth, which is too small to number.
    counts = [np.bincount(numbers.clip(0), minlength=49) for numbers in (labels.vertices[is_kept], labels.vertices)]
    is_kept &= (2 * counts[0] >= counts[1])[labels.vertices.clip(0)] | (labels.vertices <= 0)
    return _select_vertices(jaw, is_kept)


def cut_past_midline(jaw: Jaw, side: int, margin: float = 3.0) -> Jaw:
    """Cut `jaw` with a sagittal plane `margin` mm past its midline, keeping `side` and the other incisor's fragment."""
    _, mesh, labels = jaw
    x = transform_points(*compute_label_alignment(mesh, labels)).numpy()[:, 0]
    centers = [x[labels.vertices == number].mean() for number in (11, 21, 31, 41) if number in labels.vertices]
    return _select_vertices(jaw, side * (x - (np.mean(centers) if len(centers) == 2 else 0)) > -margin)


def _select_vertices(jaw: Jaw, is_kept: np.ndarray) -> Jaw:
    name, mesh, labels = jaw
    kept, faces = np.unique(mesh.faces[is_kept[mesh.faces].all(1)], return_inverse=True)
    return name, Mesh(mesh.vertices[kept], faces.reshape(-1, 3)), JawLabels(labels.vertices[kept], labels.jaw)


def write_jaws(directory: Path, jaws: Iterable[Jaw]) -> Path:
    """Write each of `jaws` to `directory` as PLY with a label sidecar, and return the path of the case list."""
    rows = []
    for name, mesh, labels in jaws:
        write_mesh(directory / f"{name}.ply", mesh)
        np.save(directory / f"{name}.npy", labels.vertices)
        rows.append({"image": f"{name}.ply", "patient": name.split("_")[0]})
    write_csv(directory / "cases.csv", rows)
    return directory / "cases.csv"
