"""Embed many slides into a directory of HDF5 files."""

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.data import InputError, claim_folder, read_inputs, refuse_to_overwrite
from monai_ext.data.datalist.slide_diagnoses import WSI_EXTENSIONS, collect_slide_inputs
from monai_ext.data.readers.slide_features import describe_mismatch, open_feature_file, read_provenance
from monai_ext.inferers.slide_features.embedder import SlideEmbedder
from monai_ext.utils.distributed import barrier, gather_lists, is_local_index
from monai_ext.utils.errors import attempt_cases
from monai_ext.utils.files import StrPath
from monai_ext.utils.packages import check_installed

__all__ = ["embed_slides"]

logger = logging.getLogger(__name__)


def embed_slides(
    embedder: SlideEmbedder,
    inputs: StrPath | Sequence[StrPath],
    output_dir: StrPath,
    mpp: float | None = None,
    resume: bool = False,
) -> list[Path]:
    """Write ``NAME.h5`` for each slide, and return the written paths. Under ``torchrun``, the slides are sharded.

    An invalid slide does not stop the others; all errors are raised together at the end.

    Args:
        embedder: the encoder and the scale.
        inputs: paths of slides, directories and tables of slides.
        output_dir: directory for the feature files. Existing files are never overwritten.
        mpp: µm per pixel of the slides that do not state theirs.
        resume: skip a slide whose output exists and comes from the same content, encoder and scale.
    """
    check_installed(["h5py"], "embed_slides")
    cases = read_inputs(inputs, collect=lambda source: collect_slide_inputs(source, WSI_EXTENSIONS))
    if not cases:
        raise InputError("inputs is empty; expected at least one slide")
    with claim_folder(output_dir) as directory:
        # CLAM and TRIDENT expect one flat directory, so only slides with equal names keep their subdirectories.
        counts = Counter(Path(case["name"]).name.casefold() for case in cases)
        for case in cases:
            slide_id = Path(case["name"]).name
            case["output"] = directory / f"{slide_id if counts[slide_id.casefold()] == 1 else case['name']}.h5"
        if not resume:
            refuse_to_overwrite((case["output"] for case in cases), "choose another output directory, or resume")
        # Completed slides come last, so that the remaining ones are divided evenly.
        cases.sort(key=lambda case: case["output"].exists())
        barrier()  # otherwise the outputs of a faster rank would be detected as existing files

        def embed_case(case: dict) -> Path | None:
            if case["output"].exists():
                _check_existing_output(case["image"], case["output"], embedder.describe_job(case["image"], mpp))
                return None
            embedder.write(case["image"], case["output"], mpp)
            return case["output"]

        local_cases = [case for index, case in enumerate(cases) if is_local_index(index)]
        results, errors = attempt_cases(embed_case, local_cases, "Embedding")
    if errors := gather_lists(errors):
        raise InputError.from_faults(f"{len(cases) - len(errors)} slides done", errors)
    written = sorted(filter(None, gather_lists(results)))
    if resume:
        logger.info("%d of %d slides were already embedded.", len(cases) - len(written), len(cases))
    return written


def _check_existing_output(slide: Path, output: Path, expected: Mapping[str, Any]) -> None:
    if not (mismatch := describe_mismatch(read_provenance(output), expected)):
        with open_feature_file(output) as file:
            actual = json.loads(file.attrs["monai_ext"])
        keys = [key for key in ("slide_digest", "slide_mpp", "mpp", "min_tissue") if actual[key] != expected[key]]
        if not keys:
            return
        difference = f"{keys[0]} is {actual[keys[0]]}, expected {expected[keys[0]]}"
        mismatch = "it comes from another slide" if keys[0] == "slide_digest" else difference
    raise InputError(f"{slide}: cannot resume with {output} ({mismatch}); choose another output directory")
