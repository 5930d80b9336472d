"""Select the cases that a job still has to process."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from monai_ext.data.identity.result_record import get_active_record
from monai_ext.utils.files import remove_partial_files
from monai_ext.utils.output_directory import refuse_to_overwrite

__all__ = ["pending_cases"]

logger = logging.getLogger(__name__)


def pending_cases(cases: Sequence[dict], outputs: Callable[[dict], Sequence[Path]], resume: bool) -> list[dict]:
    """Return the cases to process: with `resume`, those with missing `outputs`. Otherwise, reject existing outputs.

    Within a bundle's inference, an existing output must also come from the same input, weights and settings.
    """
    record, pending, existing_paths, interrupted_directories = get_active_record(), [], [], set()
    for case in cases:
        paths = outputs(case)
        case_paths = [path for path in paths if path.exists()]
        existing_paths += case_paths
        if record and resume and case_paths:
            record.verify_result(paths[0], case)
        if len(case_paths) < len(paths):
            pending.append(case)
            if record:
                record.schedule_result(paths[0], case)
                interrupted_directories.add(paths[0].parent)
    if not resume:
        refuse_to_overwrite(existing_paths, "choose another output directory, or add --resume to skip completed inputs")
    elif record:
        for directory in interrupted_directories:
            remove_partial_files(directory)
        logger.info("Skipping %d of %d inputs, whose outputs exist.", len(cases) - len(pending), len(cases))
    return pending
