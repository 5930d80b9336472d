from ignite.engine import Engine

from monai_ext.engines.training_state import TrainingState, get_training_state
from monai_ext.handlers import TimeBudget


def test_conversion_happens_once_and_keeps_attributes():
    engine = Engine(lambda engine, batch: None)
    engine.state.device, engine.state.max_epochs = "cpu", 3
    state = get_training_state(engine)
    assert (state.device, state.max_epochs, state.rank_score) == ("cpu", 3, None)
    assert get_training_state(engine) is engine.state is state


def test_documented_attributes_are_readable_on_engine_state():
    engine = Engine(lambda engine, batch: None)
    TimeBudget().attach(engine)
    engine.run(range(5), max_epochs=2)
    assert isinstance(engine.state, TrainingState)
    assert engine.state.progress == 0.95
    assert engine.state.seconds > 0
