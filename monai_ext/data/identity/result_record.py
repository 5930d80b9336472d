"""Record the input, weights and settings of each result, so that a resumed job skips only its own results."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.data.identity.file_digests import (
    MAX_UNSAMPLED_BYTES,
    compute_files_digest,
    compute_value_digest,
    list_input_files,
)
from monai_ext.data.readers.scans import is_volume_file
from monai_ext.utils.distributed import barrier, get_process_rank
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import write_text

FORMAT_VERSION = 1
RECORD_NAME = ".results"
SAMPLE_COUNT = 32
MAX_LISTED_CONFLICTS = 10

_active_record: ContextVar["ResultRecord | None"] = ContextVar("active_record", default=None)


class JobIdentity(NamedTuple):
    """The digests of what determines a job's results, apart from its inputs.

    Attributes:
        weights: the model or the method.
        settings: the settings that must be equal for all results in one table.
        input_settings: the settings that describe the inputs, such as their scale, and may differ within a table.
    """

    weights: str
    settings: str
    input_settings: str = ""


class ResultRecord:
    """The hidden file ``.results`` of an output directory, with one JSON line of digests per result.

    A result is identified by its first output file and, in a shared table, by its ``row`` key. Its entry is appended
    before its files are written, and never replaces the entry of an existing file, so a kill leaves no file that is
    attributed to the wrong input. Each rank appends to a separate file. Create it with `record_results`.
    """

    def __init__(self, output_dir: Path, job: JobIdentity) -> None:
        self.output_dir, self.job = output_dir, job
        self._prefix = os.path.join(output_dir, "")  # noqa: PTH118 (ends with a separator)
        self._entries = self._read_entries()
        self._scheduled_keys: dict[Path, tuple[str, str]] = {}
        self._conflicts: dict[tuple[str, str], str] = {}

    def verify_result(self, output: Path, case: Mapping[str, Any] | None, row: str = "") -> None:
        """Note a conflict unless the existing result at `output` is this job's and, if given, that of `case`."""
        key = self._get_key(output, row)
        if cause := self._find_mismatch(self._entries.get(key), case):
            subject = f"the rows of {row} in {output}" if row else output
            message = f"{case['image']}: {subject} {cause}" if case and not row else f"{subject} {cause}"
            self._conflicts.setdefault(key, message)

    def verify_other_results(self) -> None:
        """Note a conflict for each file that would corrupt a summary table: another model's, or a duplicate."""
        scheduled = {compute_value_digest(image): (image, key) for image, key in self._scheduled_keys.items()}
        for key, entry in self._entries.items():
            if not entry["row"] and (output := self.output_dir / entry["output"]).exists():
                self.verify_result(output, None)
                image, new_key = scheduled.get(entry.get("path", ""), (None, key))
                if new_key != key and _is_same_input(entry, {"image": image}):
                    message = f"{image}: would be listed twice, since {output} is its result under another name"
                    self._conflicts.setdefault(key, message)

    def schedule_result(self, output: Path, case: Mapping[str, Any], row: str = "") -> None:
        """Declare that processing `case` writes `output`."""
        self._scheduled_keys[case["image"]] = self._get_key(output, row)

    def start(self) -> None:
        """Raise `InputError` for any conflict. Under ``torchrun``, every process must call this before it writes."""
        if conflicts := list(self._conflicts.values()):
            omitted_count = len(conflicts) - MAX_LISTED_CONFLICTS
            lines = [*conflicts[:MAX_LISTED_CONFLICTS], *[f"and {omitted_count} more"] * (omitted_count > 0)]
            advice = "cannot resume; choose another output directory, or delete these results"
            raise InputError("\n  ".join([f"{self.output_dir}: {advice}:", *lines]))
        barrier()  # a slower rank must not see the outputs of a faster one
        if get_process_rank() == 0 and self._list_files():
            self._write_entries(self._entries)  # without superseded and truncated lines
        barrier()

    def add_input(self, case: Mapping[str, Any]) -> None:
        """Append the entry of a scheduled `case`. Call it before its outputs are written; it is thread-safe."""
        if (key := self._scheduled_keys.get(case["image"])) is None:
            return
        entry: dict[str, Any] = {"format_version": FORMAT_VERSION, "output": key[0], "row": key[1]}
        with suppress(InputError, OSError):  # the reader reports an unreadable input, and the entry then matches none
            entry |= self.job._asdict() | _identify_input(case)
        path = self.output_dir / (f"{RECORD_NAME}-{rank}" if (rank := get_process_rank()) else RECORD_NAME)
        try:
            with path.open("ab", buffering=0) as file:
                file.write(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            error.filename = str(path)  # ENOSPC errors have no filename
            raise

    def merge_entries(self) -> None:
        """Merge the files of all ranks. No other process may be appending."""
        if any(self.output_dir.glob(f"{RECORD_NAME}-*")):
            self._write_entries(self._read_entries())

    def _get_key(self, output: Path, row: str) -> tuple[str, str]:
        return str(output).removeprefix(self._prefix).replace(os.sep, "/"), row and compute_value_digest(row)

    def _find_mismatch(self, entry: dict[str, Any] | None, case: Mapping[str, Any] | None) -> str | None:
        if entry is None or "input" not in entry:
            return "exists already, and there is no record of its input and model"
        if entry["weights"] != self.job.weights:
            return "came from another model"
        if entry["settings"] != self.job.settings or (case and entry["input_settings"] != self.job.input_settings):
            return "came from other settings"
        if case and not _is_same_input(entry, case):
            return "came from a different input with the same name, or the input was modified since"
        return None

    def _list_files(self) -> list[Path]:
        """List the merged file, to which rank 0 appends, and then the files of the other ranks."""
        return [*self.output_dir.glob(RECORD_NAME), *self.output_dir.glob(f"{RECORD_NAME}-*")]

    def _read_entries(self) -> dict[tuple[str, str], dict[str, Any]]:
        entries = {}
        for path in self._list_files():
            with reading(path, "a record of results"):
                for entry in map(json.loads, path.read_bytes().split(b"\n")[:-1]):  # a kill may truncate the last line
                    if entry["format_version"] != FORMAT_VERSION:
                        raise ValueError(f"format version {entry['format_version']}; upgrade monai_ext")
                    entries[entry["output"], entry["row"]] = entry
        return entries

    def _write_entries(self, entries: Mapping[tuple[str, str], dict[str, Any]]) -> None:
        write_text(self.output_dir / RECORD_NAME, "".join(json.dumps(entry) + "\n" for entry in entries.values()))
        for path in self._list_files()[1:]:
            path.unlink()


@contextmanager
def record_results(output_dir: Path, job: JobIdentity) -> Iterator[ResultRecord]:
    """Make the record of the locked `output_dir` the active one. Call its `start` once the cases are selected."""
    record = ResultRecord(output_dir, job)
    token = _active_record.set(record)
    try:
        yield record
    finally:
        _active_record.reset(token)
    barrier()
    if get_process_rank() == 0:
        record.merge_entries()


def get_active_record() -> ResultRecord | None:
    """Return the record of the enclosing `record_results`, or None outside a job that holds the output lock."""
    return _active_record.get()


def _identify_input(case: Mapping[str, Any]) -> dict[str, Any]:
    files = list_input_files(case)
    stats = [file.stat() for file in files]
    # Volumes are hashed completely: two of them may differ in a few voxels, and inference reads all bytes anyway.
    is_sampled = any(stat.st_size > MAX_UNSAMPLED_BYTES for stat in stats) and not _is_voxel_input(case)
    return {
        "input": compute_files_digest(files, SAMPLE_COUNT if is_sampled else None),
        "path": compute_value_digest(case["image"]),
        "stamp": _compute_stamp(files, stats),
        "mtimes": _get_modification_times(stats) if is_sampled else {},
    }


def _is_voxel_input(case: Mapping[str, Any]) -> bool:
    return not case.get("is_slide") and is_volume_file(Path(case["image"]))


def _is_same_input(entry: Mapping[str, Any], case: Mapping[str, Any]) -> bool:
    if not Path(case["image"]).exists():  # deleted after it was processed
        return entry["path"] == compute_value_digest(case["image"])
    with reading(case["image"], "an input"):
        files = list_input_files(case)
        if entry["stamp"] == _compute_stamp(files, [file.stat() for file in files]):
            return True
        actual = _identify_input(case)
    # A change in place may miss the sampled chunks, but it changes the modification time of the same inode.
    is_modified = any(entry["mtimes"].get(inode, mtime) != mtime for inode, mtime in actual["mtimes"].items())
    return entry["input"] == actual["input"] and not is_modified


def _compute_stamp(files: list[Path], stats: list[os.stat_result]) -> str:
    """Hash the metadata of `files`. While it is unchanged, they need not be read again."""
    versions = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return compute_value_digest([files, versions])


def _get_modification_times(stats: list[os.stat_result]) -> dict[str, int]:
    return {str(stat.st_ino): stat.st_mtime_ns for stat in stats if stat.st_size > MAX_UNSAMPLED_BYTES}
