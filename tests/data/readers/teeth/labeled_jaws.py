"""A labeled phantom jaw for the label and case list tests."""

import numpy as np
from monai.transforms import Compose

from monai_ext.phantoms import arch_phantom
from monai_ext.transforms import AlignJawd, LoadJawLabelsd

MESH, LABELS = arch_phantom("upper", spacing=1.5)
FACE_LABELS = np.sort(LABELS[MESH.faces], axis=1)[:, 1]
INSPECT_JAW = Compose([LoadJawLabelsd(), AlignJawd(facts_only=True)])
