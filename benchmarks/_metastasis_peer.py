"""TIAToolbox's patch predictor. This script runs in the peers' environment, which lacks monai_ext.

Each line of standard input is a JSON list of a slide and a stride in pixels. One line is printed when it completes.
"""

import json
import sys
import tempfile
from pathlib import Path


def serve_jobs() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    import torch
    from tiatoolbox.models.architecture.vanilla import CNNModel
    from tiatoolbox.models.engine.io_config import IOPatchPredictorConfig
    from tiatoolbox.models.engine.patch_predictor import PatchPredictor

    # The architecture and input of its "resnet18-pcam". Random weights take the same time and need no download.
    for line in sys.stdin:
        slide, stride = json.loads(line)
        model = CNNModel("resnet18", num_classes=2)
        model.preproc_func = lambda patch: torch.as_tensor(patch) / 255
        config = IOPatchPredictorConfig([{"units": "mpp", "resolution": 1.0}], [96, 96], [stride, stride])
        with tempfile.TemporaryDirectory() as directory:
            PatchPredictor(model, batch_size=64, verbose=False).run(
                [Path(slide)],
                ioconfig=config,
                patch_mode=False,
                save_dir=Path(directory, "out"),
                output_type="zarr",
                return_probabilities=True,
            )
        print("done", file=replies, flush=True)


if __name__ == "__main__":
    serve_jobs()
