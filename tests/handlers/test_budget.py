from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine

from monai_ext.handlers import TimeBudget, WarmupDecaySchedule, budget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def record_learning_rates(handler, clock, seconds_per_step):
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=2.0), []

    def run_step(engine, batch):
        clock.now += seconds_per_step
        rates.append(optimizer.param_groups[0]["lr"])

    engine = Engine(run_step)
    handler.attach(engine)
    WarmupDecaySchedule(optimizer).attach(engine)
    engine.run(range(50), max_epochs=2)
    return rates


@pytest.mark.parametrize(("minutes", "seconds_per_step", "steps"), [(None, 9, 100), (2, 0.25, 389), (2, 1, 98)])
def test_schedule_spans_the_time_budget(clock, minutes, seconds_per_step, steps):
    handler = TimeBudget(minutes)
    clock.now = 20  # reading the data
    rates = record_learning_rates(handler, clock, seconds_per_step)
    assert len(rates) == steps
    assert minutes is None or 115 < clock.now <= 120
    assert rates.index(max(rates)) == pytest.approx(0.05 * steps, abs=1.5)
    assert max(rates) == pytest.approx(2, rel=0.01)
    assert rates[steps // 2] == pytest.approx(2 * 0.5 / 0.95, rel=0.03)
    assert rates[-1] < 0.02


def test_resumed_budget_includes_previous_time(clock):
    handler = TimeBudget(2)
    handler.load_state_dict({"seconds": 60, "training": 60, "used_up": 0})
    rates = record_learning_rates(handler, clock, 1)
    assert 55 < clock.now <= 60
    assert rates[0] == pytest.approx(1, abs=0.05)
    resumed = TimeBudget(2)
    resumed.load_state_dict(handler.state_dict())
    assert record_learning_rates(resumed, clock, 1) == []
