"""Report the files that are not used, each with its reason."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

logger = logging.getLogger(__name__)

MAX_NAMED_FILES = 5  # per reason; Pascal VOC has 14,000 images without a mask


def log_skipped_files(reasons: Mapping[Path, str]) -> None:
    """Warn about the skipped files in `reasons`. Each record's ``skipped_files`` has all the paths that it covers."""
    paths_by_reason = defaultdict(list)
    for path, reason in reasons.items():
        paths_by_reason[reason].append(path)
    for reason, paths in paths_by_reason.items():
        for path in paths[:MAX_NAMED_FILES]:
            logger.warning("%s: %s; skipped", path, reason, extra={"skipped_files": {path: reason}})
        if remaining := dict.fromkeys(paths[MAX_NAMED_FILES:], reason):
            message = "%d more files are skipped for the same reason; 'monai-ext inspect' lists them"
            logger.warning(message, len(remaining), extra={"skipped_files": remaining})
