"""What holds a Trainer back, in virtual time, and the advice in `TrainingArguments`' words."""

import re
import time
from contextlib import nullcontext

import pytest
import torch
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    default_data_collator,
)

from tests.integration.kit import find, warnings, whole
from tests.integration.kit_time import about, blamed, in_virtual_time, needs_two_cores, silent
from tests.integration.transformers.trainer_kit import QUIET, Net, Stream, Tokens, gpt2, make, train
from tests.marks import needs
from tools.device import gpu
from utilcallbacks.transformers import GPUMonitor

pytestmark = in_virtual_time


def slow_collator(samples):
    time.sleep(0.06)
    return default_data_collator(samples)


@needs_two_cores
@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize(
    ("data", "given", "source"),
    [
        (Tokens(120, 0.06), {}, "time.sleep(self.seconds / BATCH)"),
        (Tokens(120), {"data_collator": slow_collator}, "time.sleep(0.06)"),
    ],
    ids=["dataset", "collator"],
)
def test_slow_input_has_its_line_and_cost(data, given, source, accumulation):
    report = train(Net(0.03), data, given=given, gradient_accumulation_steps=accumulation)
    finding = blamed(report, "input-bound/no-workers")
    assert finding.cost == about(2 / 3)
    assert finding.source == source
    assert "dataloader_num_workers=" in finding.advice


@needs_two_cores
def test_much_accumulation_needs_a_longer_queue_and_leaves_a_batch_its_time():
    report = train(Net(0.03), Tokens(64, 0.06), gradient_accumulation_steps=16)
    finding = blamed(report, "input-bound/no-workers")
    assert "a batch takes 60 ms" in finding.message
    assert "in TrainingArguments, with dataloader_prefetch_factor=" in finding.advice


@pytest.mark.parametrize("accumulation", [1, 8, 16])
def test_the_logged_cost_does_not_depend_on_where_in_an_update_it_is_judged(accumulation, caplog):
    train(Net(0.06), Tokens(192, 0.03), gradient_accumulation_steps=accumulation)
    (warning,) = (line for line in caplog.messages if line.startswith("WARNING [input-bound]"))
    assert int(re.search(r"about\s+(\d+)%", warning)[1]) == pytest.approx(33, abs=3)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_healthy_fit_is_silent(accumulation):
    silent(train(Net(0.06), Tokens(60, 0.002), gradient_accumulation_steps=accumulation))


def test_a_default_fit_of_a_ready_made_model_is_silent():
    gpu.set_kernel_seconds(0.0005)
    given = {"eval_dataset": Tokens(4)}
    silent(train(gpt2(), Tokens(24), given=given, eval_strategy="epoch", num_train_epochs=2))


@needs("transformers", "5", "may read the count of labels in each step too")
def test_the_syncs_that_expose_a_loader_are_named_together_and_the_advice_cures_that():
    def fit(**arguments):
        return train(Net(0.06), Tokens(60, 0.04), **arguments)

    finding = find(fit(), "host-sync")
    assert "logging_nan_inf_filter=False" in finding.advice
    assert 'accelerator_config={"non_blocking": True}' in finding.advice
    assert finding.cost == about(0.4)
    silent(fit(logging_nan_inf_filter=False, accelerator_config={"non_blocking": True}))


def test_the_trainers_own_syncs_are_no_warning_while_they_cost_little():
    class Launching(Net):
        def forward(self, input_ids, labels):
            time.sleep(0.009)  # the host's time up to the first large kernel
            return super().forward(input_ids, labels)

    assert "host-sync/scalar-read" not in warnings(train(Launching(0.051), Tokens(100)))


class SlowToSave(Trainer):
    def save_model(self, *args, **kwargs):
        time.sleep(0.3)
        super().save_model(*args, **kwargs)


def test_checkpoints_are_timed():
    def fit(steps):
        arguments = {"save_strategy": "steps", "save_steps": steps}
        return train(Net(0.06), Tokens(100), kind=SlowToSave, **arguments)

    finding = blamed(fit(5), "loop-overhead/checkpoint")
    assert finding.cost == about(0.5)
    assert "save_steps" in finding.advice
    silent(fit(100))


def test_frequent_evaluation_names_eval_steps():
    given = {"eval_dataset": Tokens(12)}
    report = train(Net(0.06), Tokens(32), given=given, eval_strategy="steps", eval_steps=4)
    assert "eval_steps" in blamed(report, "loop-overhead/validation").advice


def test_a_slow_evaluation_loader_is_input():
    given = {"eval_dataset": Tokens(8, 0.2)}
    report = train(Net(0.06), Tokens(80), given=given, eval_strategy="steps", eval_steps=20)
    assert "validation" in find(report, "input-bound").message


class Tracker(TrainerCallback):
    def on_log(self, *args, **kwargs):
        time.sleep(0.04)


class Plotter(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        time.sleep(0.04)


def test_a_slow_integration_names_logging_steps():
    report = train(Net(0.06), Tokens(60), [Tracker()], logging_steps=1)
    finding = blamed(report, "loop-overhead/logging")
    assert finding.cost == about(0.4)
    assert "logging_steps" in finding.advice


def test_a_slow_callback_is_named():
    finding = blamed(train(Net(0.06), Tokens(60), [Plotter()]), "loop-overhead/callback")
    assert "Plotter.on_step_end" in finding.message
    assert finding.cost == about(0.4)


@pytest.mark.simulated
@pytest.mark.parametrize("utilization", [False, True])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_without_a_stream_the_blocking_copy_shows_the_loaders_cost(utilization, accumulation):
    arguments = {"logging_nan_inf_filter": False, "gradient_accumulation_steps": accumulation}
    with gpu.like_mps(utilization):
        report = train(Net(0.06), Tokens(80, 0.04), **arguments)
    assert blamed(report, "input-bound/no-workers").cost == about(0.4)


@pytest.mark.simulated
def test_without_a_stream_a_quick_copy_that_does_not_block_shows_nothing():
    arguments = {"logging_nan_inf_filter": False, "accelerator_config": {"non_blocking": True}}
    with gpu.like_mps():
        report = train(Net(0.06), Tokens(80, 0.04), **arguments)
    assert [finding.code for finding in report.findings] == ["readings-limited"]


@pytest.mark.simulated
def test_without_a_stream_the_nan_filter_is_not_the_cure_for_code_before_it():
    class Slow(Net):
        def forward(self, input_ids, labels):
            time.sleep(0.04)
            return super().forward(input_ids, labels)

    with gpu.like_mps(utilization=True):
        report = train(Slow(0.05), Tokens(80))
    blamed(report, "host-code")
    assert not any(finding.cost for finding in report.findings if finding.code == "host-sync")


@pytest.fixture(params=["with a stream", "like MPS"])
def either_device(request):
    with gpu.like_mps(utilization=True) if request.param == "like MPS" else nullcontext():
        yield


def test_generation_is_no_stall_and_no_sync(either_device):
    """A later batch generates for far longer than the first, and than the time-out."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=32, decoder_start_token_id=0, **sizes))
    decoded = []

    def take_time(module, *_):
        if not module.training:
            decoded.append(None)
        gpu.launch(2.0 if len(decoded) == 15 and not module.training else 0.1)

    model.lm_head.register_forward_hook(take_time)
    generation = {"predict_with_generate": True, "generation_max_length": 4}
    monitor = GPUMonitor(stall_timeout=1)
    Seq2SeqTrainer(
        model=model,
        args=Seq2SeqTrainingArguments(**QUIET, **generation, eval_strategy="epoch"),
        train_dataset=Tokens(60),
        eval_dataset=Tokens(5),
        compute_metrics=lambda predictions: {"score": 0},
        callbacks=[monitor],
    ).train()
    assert len(decoded) >= 15
    silent(whole(monitor.report))


def test_a_step_that_hangs_is_a_stall():
    steps = iter(range(100))

    def hang(hidden):
        time.sleep(3 if next(steps) == 10 else 0)
        return hidden

    monitor = GPUMonitor(stall_timeout=1)
    make(Net(0.06, hang), Tokens(20), [monitor]).train()
    assert find(monitor.report, "stalled").source.startswith("time.sleep(3")


def test_the_batches_that_resuming_skips_are_no_stall_and_no_input():
    """A stream is skipped by reading it, which takes 3 s here."""
    data = Stream(Tokens(400, 0.02))
    stop = {"max_steps": 150, "save_strategy": "steps", "save_steps": 150}
    make(Net(0.3), data, **stop).train()
    monitor = GPUMonitor(stall_timeout=1)
    make(Net(0.3), data, [monitor], max_steps=180).train(resume_from_checkpoint=True)
    report = whole(monitor.report)
    assert warnings(report) == []
    (epoch,) = report.run.epochs
    assert epoch.metrics["gpu/input_wait_pct"] == pytest.approx(6, abs=1)
