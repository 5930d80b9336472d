"""A loaded phantom jaw for the network and inferer tests, and a network's scores on it."""

import numpy as np
import trimesh

from monai_ext.data import JawLabels, Mesh
from monai_ext.data.views.teeth import compute_label_alignment
from monai_ext.metrics import tooth_scores
from monai_ext.ops import Cloud
from monai_ext.phantoms import arch_phantom
from monai_ext.transforms import LabelVerticesd, LoadJawd

SPACING = 1.6


def load_phantom(spacing=0.8, has_faces=True):
    mesh, labels = arch_phantom("upper", 0, spacing)
    if not has_faces:  # sample steep walls too, as a scanner does; the phantom's vertices do not cover them
        positions, face = trimesh.sample.sample_surface(
            trimesh.Trimesh(mesh.vertices, mesh.faces, process=False), 9000, seed=0
        )
        mesh, labels = Mesh(np.array(positions)), np.sort(labels[mesh.faces[face]], axis=1)[:, 1]
    return LoadJawd(SPACING)({"image": "a.ply", "mesh": mesh, "label": JawLabels(labels, "upper")})


def align_image(item):
    return (
        Cloud.from_rows(item["image"].T).moved(compute_label_alignment(item["mesh"], item["label"])[1]).rows().T[None]
    )


def compute_scores(network, inferer, item, device="cpu"):
    prediction = LabelVerticesd()(item | {"pred": inferer(align_image(item).to(device), network.eval())[0]})["pred"]
    return tooth_scores(item["mesh"].vertices, item["label"].vertices, prediction.labels)
