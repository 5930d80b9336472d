"""Run pydensecrf in the peers' environment, which does not have monai_ext.

Each input line is the path of a problem's .npz file, and each output line signals its completion. The first result for
a problem is also saved next to its file.
"""

import sys
from pathlib import Path

import numpy as np
from pydensecrf.densecrf import DenseCRF

if __name__ == "__main__":
    problems: dict[Path, dict[str, np.ndarray]] = {}
    for line in sys.stdin:
        path = Path(line.strip())
        if is_new := path not in problems:
            problems = {path: dict(np.load(path))}
        problem = problems[path]
        crf = DenseCRF(*problem["unary"].shape[::-1])
        crf.setUnaryEnergy(problem["unary"])
        for index, weight in enumerate(problem["weights"]):
            crf.addPairwiseEnergy(problem[f"points{index}"], compat=float(weight))
        result = crf.inference(int(problem["iterations"]))
        if is_new:
            np.save(path.with_suffix(".npy"), np.array(result))
        print("done", flush=True)
