import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from monai_ext.utils import threads


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 3)


def collect_spans(item_count):
    spans = []
    threads.run_on_spans(spans.append, item_count, min_span_length=10)
    return sorted(spans)


def test_spans_cover_the_items_once():
    assert collect_spans(100) == [(0, 33), (33, 66), (66, 100)]
    assert collect_spans(25) == [(0, 12), (12, 25)]
    assert collect_spans(19) == [(0, 19)]


def test_pool_thread_does_not_divide_its_work():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(collect_spans, 100).result() == [(0, 100)]


def test_error_of_another_thread_is_raised():
    def fail_outside_main_thread(span):
        if threading.current_thread() is not threading.main_thread():
            raise ValueError(span)

    with pytest.raises(ValueError, match="33"):
        threads.run_on_spans(fail_outside_main_thread, 100, 10)
