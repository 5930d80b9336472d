"""Lock an output directory, and protect existing files from being overwritten."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from monai_ext.utils.distributed import barrier, get_process_rank
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath, remove_partial_files

__all__ = ["claim_folder", "refuse_to_overwrite"]


@contextmanager
def claim_folder(folder: StrPath) -> Iterator[Path]:
    """Create the directory `folder` and lock it against other jobs. The OS releases the lock of a killed job.

    Under ``torchrun``, all processes of the job synchronize on entry and on exit.
    """
    path = Path(str(folder))
    with _lock_directory(path) if get_process_rank() == 0 else nullcontext():
        barrier()
        yield path
        barrier()


@contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path}: is a file; the output must be a directory")
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"{path}: another process is writing to this directory") from error
    try:
        remove_partial_files(path)
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove an open file, and there the lock deletes it
            Path(lock.lock_file).unlink()
        lock.release()


def refuse_to_overwrite(paths: Iterable[Path], advice: str = "choose another output directory") -> None:
    """Raise an `InputError` that ends with `advice` if any of `paths` exists."""
    if existing := [path for path in paths if path.exists()]:
        remainder = f" (and {len(existing) - 1} more)" if len(existing) > 1 else ""
        raise InputError(f"{existing[0]}: exists already{remainder}; {advice}")
