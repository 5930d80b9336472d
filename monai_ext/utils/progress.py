"""Progress bars, shown on a terminal only."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from monai_ext.utils.distributed import get_process_rank

_console = Console(stderr=True)


def create_progress_bar() -> Progress:
    """Return a transient progress bar, which is enabled only for rank 0 on a terminal."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(
        *columns, console=_console, transient=True, disable=not _console.is_terminal or get_process_rank() != 0
    )


def track_progress[Item](items: Sequence[Item], title: str) -> Iterator[Item]:
    """Iterate over `items` with a progress bar labeled `title`."""
    with create_progress_bar() as bar:
        yield from bar.track(items, description=title)
