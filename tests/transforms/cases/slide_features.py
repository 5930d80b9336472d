import numpy as np

from tests.transforms.cases import Case

CASES = [Case("RandPatchSubset", lambda: np.arange(120, dtype=np.float32).reshape(4, 30))]
