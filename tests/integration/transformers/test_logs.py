"""The metrics go out with the Trainer's own logs."""

import json
import logging
import re
from pathlib import Path

import pytest
from transformers import BatchEncoding, TrainerCallback, default_data_collator

from tests.integration.kit import CORE_METRICS, whole
from tests.integration.kit_time import in_virtual_time
from tests.integration.trackers import (
    board_values,
    local_mlflow,
    needs_mlflow,
    needs_wandb,
    offline_wandb,
    wandb_summary,
)
from tests.integration.transformers.trainer_kit import BATCH, LENGTH, Net, Tokens, make, rows
from utilcallbacks.records.reader import read_entries
from utilcallbacks.records.timing import Window
from utilcallbacks.transformers import GPUMonitor


class SlowFromStep(TrainerCallback):
    """Makes the loader take 0.1 s a batch from step 40 on."""

    def __init__(self, data):
        self.data = data

    def on_step_end(self, args, state, control, **kwargs):
        self.data.seconds = 0.1 if state.global_step >= 40 else 0


@in_virtual_time
def test_each_row_covers_the_time_since_the_last_across_epochs():
    data = Tokens(30)
    callbacks = [GPUMonitor(), SlowFromStep(data)]
    trainer = make(Net(0.1), data, callbacks, logging_steps=20, num_train_epochs=2)
    trainer.train()
    _, fast, slow = rows(trainer)
    assert fast.keys() >= CORE_METRICS
    for key, expected in {
        "gpu/util_pct": (100, 50),
        "gpu/step_ms": (100, 200),
        "gpu/tokens_per_s": (BATCH * LENGTH / 0.1, BATCH * LENGTH / 0.2),
    }.items():
        assert (fast[key], slow[key]) == pytest.approx(expected, rel=0.06), key


@in_virtual_time
def test_tokens_are_those_of_every_micro_batch_and_of_a_tokenizers_batch():
    given = {"data_collator": lambda samples: BatchEncoding(default_data_collator(samples))}
    arguments = {"logging_steps": 4, "gradient_accumulation_steps": 4}
    trainer = make(Net(0.1), Tokens(32), [GPUMonitor()], given=given, **arguments)
    trainer.train()
    assert rows(trainer)[-1]["gpu/tokens_per_s"] == pytest.approx(BATCH * LENGTH / 0.1, rel=0.02)


@in_virtual_time
def test_rows_in_quick_succession_share_a_measurement():
    monitor = GPUMonitor(output_dir="records")
    trainer = make(Net(0.02), Tokens(300), [monitor], logging_steps=1)
    trainer.train()
    rates = [row["gpu/tokens_per_s"] for row in rows(trainer)[20:]]
    assert rates == pytest.approx([BATCH * LENGTH / 0.02] * 280, rel=0.02)
    (record,) = Path("records").rglob("*.jsonl")
    assert sum(isinstance(entry, Window) for _, entry in read_entries(record)) < 100


def test_a_batch_without_input_ids_gives_no_tokens():
    class Renamed(Net):
        def forward(self, pixels, labels):
            return super().forward(pixels, labels)

    data = [{"pixels": ids, "labels": ids} for ids in Tokens().ids]
    trainer = make(Renamed(), data, [GPUMonitor()], logging_steps=4)
    trainer.train()
    assert [("gpu/step_ms" in row, "gpu/tokens_per_s" in row) for row in rows(trainer)] == [
        (True, False)
    ] * 2


def test_tensorboard_gets_them_though_its_callback_comes_first(tmp_path):
    trainer = make(callbacks=[GPUMonitor()], logging_steps=4, report_to="tensorboard")
    trainer.train()
    values = board_values(tmp_path)
    assert values["train/gpu/weights_on_gpu_pct"] == [(4, 100), (8, 100)]
    assert "ran on the GPU" in str(values["utilcallbacks/verdict/text_summary"])


@needs_wandb
def test_wandb_gets_them_and_the_verdict(tmp_path):
    with offline_wandb(tmp_path) as run:
        make(callbacks=[GPUMonitor()], logging_steps=4, report_to="wandb").train()
        summary = wandb_summary(run)
    assert summary["train/gpu/weights_on_gpu_pct"] == 100
    assert "ran on the GPU" in summary["utilcallbacks/verdict"]


@needs_mlflow
def test_mlflow_gets_them_and_the_verdict(tmp_path):
    with local_mlflow(tmp_path) as mlflow, mlflow.start_run() as run:
        make(callbacks=[GPUMonitor()], logging_steps=4, report_to="mlflow").train()
        mlflow.flush_async_logging()
        stored = mlflow.get_run(run.info.run_id).data
    assert stored.metrics["gpu/weights_on_gpu_pct"] == 100
    assert "ran on the GPU" in stored.tags["utilcallbacks/verdict"]


def test_a_checkpoint_has_them_as_valid_json_and_nothing_else_of_the_monitor():
    monitor = GPUMonitor(metrics="all")
    make(callbacks=[monitor], logging_steps=1, save_strategy="steps", save_steps=4).train()
    whole(monitor.report)
    folder = Path("out/checkpoint-4")
    state = json.loads((folder / "trainer_state.json").read_text(), parse_constant=pytest.fail)
    assert [row["gpu/weights_on_gpu_pct"] for row in state["log_history"]] == [100] * 4
    assert [file for file in folder.iterdir() if b"utilcallbacks." in file.read_bytes()] == []


def test_the_row_on_the_console_stays_short_and_the_bar_whole(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("utilcallbacks"), "propagate", False)
    make(callbacks=[GPUMonitor()], logging_steps=4, disable_tqdm=False).train()
    out, err = capsys.readouterr()
    assert "'loss'" in out
    assert "gpu/" not in out
    assert "utilcallbacks: verdict" in err
    assert re.findall(r"[^\r\n]utilcallbacks: .*", err) == []
