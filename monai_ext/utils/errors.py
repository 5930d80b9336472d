"""The exception for invalid user input, and helpers that raise and collect it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike

from monai_ext.utils.progress import track_progress

__all__ = ["InputError", "find_input_error", "reading"]


class InputError(ValueError):
    """A file or setting is invalid. The message names it and states the cause."""

    @classmethod
    def from_faults(cls, source: object, faults: Sequence[str]) -> "InputError":
        """Combine the error messages `faults` about `source` into one exception, so that all can be fixed at once."""
        if len(faults) == 1:
            return cls(faults[0])
        return cls("\n  ".join([f"{source}: {len(faults)} errors", *faults]))


@contextmanager
def reading(path: str | PathLike[str], kind: str) -> Iterator[None]:
    """Convert any exception of a third-party reader into an `InputError` that names `path` and its file type `kind`."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except Exception as error:
        cause = str(error).strip().splitlines() or [type(error).__name__]
        raise InputError(f"{path}: cannot be read as {kind} ({cause[-1].partition(' <_io.')[0]})") from error


def find_input_error(error: BaseException | None) -> InputError | None:
    """Return the `InputError` in the cause chain of `error`, or None. MONAI wraps transform and config errors."""
    while error is not None and not isinstance(error, InputError):
        error = error.__cause__
    return error


def describe_input_error(error: Exception, case: dict) -> str:
    """Return the message of the `InputError` that caused `error`, naming the file of `case`. Re-raise other errors."""
    if (input_error := find_input_error(error)) is None:
        raise error
    is_named = any(str(case[key]) in str(input_error) for key in ("image", "label") if key in case)
    return str(input_error) if is_named else f"{case['image']}: {input_error}"


def attempt_cases[Result](
    function: Callable[[dict], Result], cases: Sequence[dict], title: str
) -> tuple[list[Result], list[str]]:
    """Call `function` on each case with a progress bar. Return the results and the messages of any `InputError`."""
    results, errors = [], []
    for case in track_progress(cases, title):
        try:
            results.append(function(case))
        except Exception as error:
            errors.append(describe_input_error(error, case))
    return results, errors
