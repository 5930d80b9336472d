import numpy as np
import pytest
from scipy import stats

from monai_ext.metrics import Scoring
from monai_ext.metrics.comparison import bootstrap_differences


class MeanScoring(Scoring):
    def case(self, item):
        return {"x": item["x"]}

    def summary(self, table):
        return {"mean": table["x"].mean()}


def test_interval_matches_paired_t_test_over_patients():
    generator = np.random.default_rng(0)
    first = generator.normal(size=60)
    second = first + generator.normal(0.05, 0.02, 60)
    tables = [{"patient": np.repeat(np.arange(60), 5), "x": np.repeat(values, 5)} for values in (first, second)]
    actual = bootstrap_differences([MeanScoring()] * 2, tables)["mean"]
    assert actual == pytest.approx(tuple(stats.ttest_rel(second, first).confidence_interval()), abs=1e-3)
