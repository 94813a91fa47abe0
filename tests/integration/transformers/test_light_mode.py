"""Light mode under the Trainer, in virtual time."""

import pytest
from transformers import TrainerCallback

from tests.integration.kit import ours_on, warnings, whole
from tests.integration.kit_light import MAX_CALLS, STEP_S, Script, steps_of
from tests.integration.kit_time import about, in_virtual_time, silent
from tests.integration.transformers.trainer_kit import BATCH, LENGTH, Net, Tokens, make, rows
from tests.marks import needs
from utilcallbacks.transformers import GPUMonitor

pytestmark = [in_virtual_time, pytest.mark.simulated]


@pytest.fixture
def monitor():
    return GPUMonitor()


class EachStep(TrainerCallback):
    def __init__(self, script):
        self.script = script

    def on_step_begin(self, *_, **__):
        self.script()


@needs("transformers", "5.20", "has no method for an epoch, so more wrappers stay")
def test_a_step_is_only_counted(monitor):
    script = Script()
    with script.counting_calls():
        make(Net(STEP_S), Tokens(300), [monitor, EachStep(script)]).train()
    silent(whole(monitor.report))
    assert script.usual_calls <= MAX_CALLS


@pytest.mark.parametrize("accumulation", [1, 4])
def test_epochs_rows_and_evaluations_are_still_followed(monitor, accumulation):
    def note_mode(hidden):
        in_training.append(net.training)
        return hidden

    in_training = []
    net = Net(STEP_S, note_mode)
    trainer = make(
        net,
        Tokens(122),
        [monitor],
        given={"eval_dataset": Tokens(2)},
        num_train_epochs=3,
        gradient_accumulation_steps=accumulation,
        logging_steps=40 // accumulation,
        eval_strategy="steps",
        eval_steps=100 // accumulation,
    )
    trainer.train()
    report = whole(monitor.report)
    evaluations = sum("eval_loss" in row for row in trainer.state.log_history)
    assert report.time.light_s > 15
    assert len(report.epochs) == 3
    assert report.run.steady.validations == evaluations
    assert steps_of(report) == sum(in_training)
    last = rows(trainer)[-1]
    assert last["gpu/step_ms"] == pytest.approx(1e3 * STEP_S, rel=0.02)
    assert last["gpu/util_pct"] == pytest.approx(100, abs=1)
    assert last["gpu/tokens_per_s"] == pytest.approx(BATCH * LENGTH / STEP_S, rel=0.06)


def test_a_long_callback_is_timed_and_is_no_stall(monitor):
    make(Net(STEP_S), Tokens(260), [monitor, EachStep(Script(at_250=60))]).train()
    report = whole(monitor.report)
    assert report.time.light_s > 5
    assert "stalled" not in warnings(report)
    assert report.time.host["callbacks"] == about(60 / report.time.steady_s)


def test_a_callbacks_own_evaluation_is_no_validation(monitor):
    def evaluate():
        if trainer.state.global_step == 250:
            trainer.evaluate(Tokens(2))

    trainer = make(Net(STEP_S), Tokens(260), [monitor, EachStep(evaluate)])
    trainer.train()
    report = whole(monitor.report)
    assert report.time.light_s > 5
    assert (steps_of(report), report.run.steady.validations) == (260, 0)


def test_an_error_ends_the_run_and_leaves_nothing_behind(monitor):
    trainer = make(Net(STEP_S), Tokens(260), [monitor, EachStep(Script(at_250=ValueError()))])
    with pytest.raises(ValueError):
        trainer.train()
    assert not ours_on(trainer, trainer.callback_handler)
    assert whole(monitor.report).run.end.error == "ValueError"
    assert monitor.report.time.light_s > 5
