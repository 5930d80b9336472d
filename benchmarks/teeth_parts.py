"""Time the mesh readers, neighbor searches, tooth scores and transforms against libraries, on phantom jaws.

The VTP rows require ``pip install vtk``, which writes the files and is their peer.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import trimesh
from monai.data import DataLoader, Dataset
from scipy.spatial import cKDTree
from sklearn.metrics import average_precision_score, jaccard_score
from sklearn.neighbors import NearestNeighbors

from benchmarks._harness import print_table, time_interleaved
from monai_ext import transforms
from monai_ext.data import FoundTeeth, Mesh, TeethWriter, read_mesh, write_json, write_mesh
from monai_ext.metrics import TeethScoring, box_average_precision, tooth_scores
from monai_ext.ops import nearest_neighbours, radius_neighbours
from monai_ext.phantoms import arch_phantom

Rows = Iterator[tuple[str, Callable[[], dict[str, Callable[[], object]]]]]
"""Each job's name, and a function that returns the callables to time: ``ours`` and its peers."""
PHANTOM_AREA = 2090  # mm², in occlusal projection
LOADER_ITEM_COUNT = 2
FORMATS = {
    "Binary STL": ("a.stl", {}),
    "ASCII STL": ("b.stl", {"file_type": "stl_ascii"}),
    "Binary PLY": ("a.ply", {}),
    "ASCII PLY": ("b.ply", {"encoding": "ascii"}),
    "OBJ": ("a.obj", {}),
}


def create_reader_jobs(mesh: Mesh, labels: np.ndarray, directory: Path) -> Rows:
    """Yield the reader jobs. trimesh welds STL vertices, as `read_mesh` does, and does not process other formats."""
    reference = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)

    def prepare_trimesh(path: Path, options: dict) -> dict:
        reference.export(path, **options)
        peer = partial(trimesh.load, path, process=path.suffix == ".stl")
        return {"ours": partial(read_mesh, path), "trimesh": peer}

    def prepare_xyz() -> dict:
        np.savetxt(path := directory / "a.xyz", mesh.vertices, "%.5f")
        return {"ours": partial(read_mesh, path), "trimesh": partial(trimesh.load, path)}

    def prepare_vtp() -> dict:
        from vtkmodules.vtkIOPLY import vtkPLYReader
        from vtkmodules.vtkIOXML import vtkXMLPolyDataReader, vtkXMLPolyDataWriter

        write_mesh(directory / "c.ply", mesh)
        source, path = vtkPLYReader(file_name=str(directory / "c.ply")), str(directory / "a.vtp")
        vtkXMLPolyDataWriter(file_name=path, input_connection=source.GetOutputPort()).Write()
        return {"ours": partial(read_mesh, path), "VTK": lambda: vtkXMLPolyDataReader(file_name=path).Update()}

    for name, (file, options) in FORMATS.items():
        yield f"Read {name}", partial(prepare_trimesh, directory / file, options)
    yield "Read XYZ", prepare_xyz
    if find_spec("vtkmodules"):
        yield "Read VTP", prepare_vtp


def create_neighbor_jobs(mesh: Mesh, _labels: np.ndarray, _directory: Path) -> Rows:
    """Yield the neighbor search jobs, each of which includes building its tree. The peers may use all cores."""
    points = mesh.vertices.astype(np.float32)
    tensor, radius = torch.from_numpy(points), 2.5 * np.sqrt(PHANTOM_AREA / len(points))

    def find_pairs() -> object:
        tree = cKDTree(points)
        return tree.sparse_distance_matrix(tree, radius, output_type="ndarray")

    nearest = {
        "ours": partial(nearest_neighbours, tensor, tensor, 12),
        "SciPy": lambda: cKDTree(points).query(points, 12, workers=torch.get_num_threads()),
        "scikit-learn": lambda: NearestNeighbors(n_neighbors=12, n_jobs=-1).fit(points).kneighbors(points),
    }
    yield "12 nearest neighbors", lambda: nearest
    yield "Radius neighbors", lambda: {"ours": partial(radius_neighbours, tensor, tensor, radius), "SciPy": find_pairs}


def create_metric_jobs(mesh: Mesh, labels: np.ndarray, _directory: Path) -> Rows:
    """Yield the metric jobs. Each peer computes only one score."""
    predicted, boxes = np.roll(labels, 3), np.random.default_rng(0).random((16, 16))
    scores = {
        "ours": partial(tooth_scores, mesh.vertices, labels, predicted),
        "scikit-learn": partial(jaccard_score, labels, predicted, average="macro"),
    }
    precision = {
        "ours": partial(box_average_precision, boxes, boxes[0], 0.5),
        "scikit-learn": partial(average_precision_score, boxes[1] > 0.5, boxes[0]),
    }
    yield "tooth_scores", lambda: scores
    yield "box_average_precision, 16 teeth", lambda: precision


def create_pipeline_jobs(mesh: Mesh, labels: np.ndarray, directory: Path) -> Rows:
    """Yield the jobs for the bundles' preprocessing and postprocessing, which have no peers."""
    write_mesh(directory / "e.ply", mesh)
    write_mesh(directory / "f.ply", Mesh(mesh.vertices))
    write_json(directory / "e.json", {"labels": labels.tolist()})
    case = {"name": "e", "image": directory / "e.ply", "label": directory / "e.json"}
    loaded = transforms.LoadJawd()(transforms.LoadJawLabelsd()(case))
    make_prediction = partial(FoundTeeth, jaw="lower", confidence=dict.fromkeys(range(49), 1.0))
    postprocessed = loaded | {"pred": make_prediction(labels)}

    def prepare_transform(transform: Callable, item: dict) -> dict:
        loader = DataLoader(Dataset([item] * LOADER_ITEM_COUNT, transform), collate_fn=list)
        return {"ours": partial(transform, item), "loader": partial(list, loader)}

    yield "LoadJawLabelsd", partial(prepare_transform, transforms.LoadJawLabelsd(), case)
    yield "LoadJawd", partial(prepare_transform, transforms.LoadJawd(), case)
    yield "LoadJawd, a point cloud", partial(prepare_transform, transforms.LoadJawd(), {"image": directory / "f.ply"})
    yield "AlignJawd", partial(prepare_transform, transforms.AlignJawd(), loaded)
    yield (
        "RandJawCropd",
        lambda: prepare_transform(transforms.RandJawCropd().set_random_state(0), transforms.AlignJawd()(loaded)),
    )
    by_face = loaded | {"pred": make_prediction(labels[mesh.faces[:, 0]])}
    yield "LabelVerticesd", partial(prepare_transform, transforms.LabelVerticesd(), by_face)
    yield "TeethScoring", lambda: {"ours": partial(TeethScoring().case, postprocessed)}
    yield "TeethWriter", lambda: {"ours": partial(TeethWriter(directory), postprocessed)}


PARTS = {
    "readers": create_reader_jobs,
    "neighbors": create_neighbor_jobs,
    "metrics": create_metric_jobs,
    "steps": create_pipeline_jobs,
}


def main(arguments: list[str]) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser("teeth_parts", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000, 1_000_000], help="in vertices")
    parser.add_argument("--only", default="", help="a regular expression for the jobs to time")
    options, rows = parser.parse_args(arguments), []
    for size in options.sizes:
        mesh, labels = arch_phantom(spacing=np.sqrt(PHANTOM_AREA / size))
        with tempfile.TemporaryDirectory() as temporary_directory:
            for part in options.parts:
                for name, prepare in PARTS[part](mesh, labels, Path(temporary_directory)):
                    if re.search(options.only, name):
                        seconds = time_interleaved(prepare(), repeats=5 if size < 50_000 else 1)
                        rows.append({"Job": name, "Vertices": len(labels), **_format_timings(seconds)})
                        print(rows[-1], file=sys.stderr, flush=True)
    print_table(sorted(rows, key=lambda row: row["Job"]))


def _format_timings(seconds: dict[str, float]) -> dict[str, object]:
    ours = seconds.pop("ours")
    columns: dict[str, object] = {"ms": round(1000 * ours, 1)}
    if "loader" in seconds:
        columns["In a DataLoader"] = round(1000 * seconds["loader"] / LOADER_ITEM_COUNT, 1)
    elif seconds:
        peer = min(seconds, key=seconds.__getitem__)
        columns |= {
            "Fastest peer": peer,
            "Its ms": round(1000 * seconds[peer], 1),
            "Times faster": seconds[peer] / ours,
        }
    return columns
