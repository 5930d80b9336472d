from concurrent.futures import ThreadPoolExecutor

import pytest

from monai_ext.utils.prefetch import prefetch_results


@pytest.mark.parametrize("prefetch_count", [0, 3, 20])
def test_results_are_ordered_and_prefetching_is_bounded(prefetch_count):
    items = iter(range(10))
    with ThreadPoolExecutor(2) as executor:
        results = prefetch_results(executor, str, items, prefetch_count)
        assert next(results) == "0"
        assert list(items) == list(range(prefetch_count + 1, 10))
        assert list(results) == [str(item) for item in range(1, min(prefetch_count + 1, 10))]
