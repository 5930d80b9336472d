"""Use as many threads as torch would, without importing torch."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise


def get_thread_count() -> int:
    """Return torch's thread count. Without torch, return ``OMP_NUM_THREADS`` or the number of usable cores."""
    if "torch" in sys.modules:
        return sys.modules["torch"].get_num_threads()
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() and int(limit) else core_count


def run_on_spans(function: Callable[[tuple[int, int]], None], item_count: int, min_span_length: int) -> None:
    """Call `function`, which releases the GIL, in parallel on (start, stop) spans that cover `item_count` items.

    Only the main thread divides its work, since any other belongs to a pool that occupies the cores already.
    """
    span_count = min(item_count // min_span_length, get_thread_count())
    if span_count < 2 or threading.current_thread() is not threading.main_thread():
        return function((0, item_count))
    first, *others = pairwise(item_count * index // span_count for index in range(span_count + 1))
    with ThreadPoolExecutor(len(others)) as pool:  # its threads end here, so a later fork is safe
        results = pool.map(function, others)
        function(first)
        list(results)
