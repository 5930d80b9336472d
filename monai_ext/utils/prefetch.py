"""An ordered, threaded ``map`` with bounded memory. ``Executor.map`` has ``buffersize`` only from Python 3.14."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future


def prefetch_results[Item, Result](
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item], prefetch_count: int
) -> Iterator[Result]:
    """Yield `function` of each item in order, with up to `prefetch_count` later calls submitted to `executor`."""
    futures: deque[Future[Result]] = deque()
    for item in items:
        futures.append(executor.submit(function, item))
        if len(futures) > prefetch_count:
            yield futures.popleft().result()
    while futures:
        yield futures.popleft().result()
