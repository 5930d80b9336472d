"""A phantom jaw for the transform tests."""

from monai_ext.data import JawLabels
from monai_ext.phantoms import arch_phantom
from monai_ext.transforms import LoadJawd

MESH, LABELS = arch_phantom("upper", spacing=0.9)


def load_jaw(mesh=MESH, **options):
    return LoadJawd(1.2, **options)({"image": "a.ply", "mesh": mesh, "label": JawLabels(LABELS, "upper")})
