"""What the monitor leaves alone in any Keras. A bed's test_harmless.py imports these tests.

The bed gives the fixture `keras`, so that they also run on Keras 2.
"""

import contextlib
import csv
from collections import Counter

import numpy as np
import pytest

import utilcallbacks
from tests.integration.kit import in_a_fork, ours_on, spy, whole
from utilcallbacks.keras import GPUMonitor

X = np.ones((8, 4), "float32")
Y = np.ones((8, 1), "float32")
QUIET = {"batch_size": 4, "verbose": 0}


def compiled(keras, kind=None):
    net = (kind or keras.Sequential)([keras.Input((4,)), keras.layers.Dense(1)])
    net.compile("sgd", "mse", metrics=["mae"], jit_compile=keras.backend.backend() == "jax")
    return net


@pytest.fixture(scope="module")
def nets(keras):
    """Two models for all the tests, so that their steps are compiled once."""
    return compiled(keras), compiled(keras)


def counts(report):
    """The epochs' numbers, how many steps and validations there were, and the outcome."""
    totals = report.run.warm_up, report.run.steady
    steps = sum(total.steps for total in totals)
    validations = sum(total.validations for total in totals)
    return [epoch.epoch for epoch in report.epochs], steps, validations, report.outcome


def at(keras, hook, action):
    """A callback that calls `action()` in that hook, but not from within the action."""

    def method(self, *args, **kwargs):
        if not running:
            running.append(True)
            action()
            running.pop()

    running = []
    return type("Starter", (keras.callbacks.Callback,), {hook: method})()


def caught(function, *args, **kwargs):
    with pytest.raises(Exception):  # noqa: B017 (each backend has its own)
        function(*args, **kwargs)


RUNS = {
    "fit": lambda net, other, shared: other.fit(X, Y, callbacks=shared, epochs=3, **QUIET),
    "evaluate": lambda net, other, shared: net.evaluate(X, Y, callbacks=shared, **QUIET),
    "other model": lambda net, other, shared: other.evaluate(X, Y, callbacks=shared, **QUIET),
    "predict": lambda net, other, shared: net.predict(X, callbacks=shared, **QUIET),
    "train_on_batch": lambda net, other, shared: net.train_on_batch(X[:4], Y[:4]),
    "test_on_batch": lambda net, other, shared: net.test_on_batch(X[:4], Y[:4]),
    "bad batch": lambda net, other, shared: caught(net.train_on_batch, X[:4, :3], Y[:4]),
}


@pytest.mark.parametrize(
    ("run", "hook"),
    [
        ("fit", "on_epoch_end"),
        ("evaluate", "on_epoch_end"),
        ("predict", "on_epoch_end"),
        ("train_on_batch", "on_epoch_end"),
        ("bad batch", "on_epoch_end"),
        ("fit", "on_epoch_begin"),
        ("other model", "on_train_begin"),
        ("other model", "on_test_begin"),
        ("test_on_batch", "on_test_end"),
    ],
)
def test_a_run_that_a_callback_starts(keras, nets, run, hook, tmp_path):
    if run == "bad batch":  # on JAX a failed step may have taken the model's state with it
        nets = compiled(keras), None
    monitor = GPUMonitor(output_dir=tmp_path, trace_ops=False)
    starter = at(keras, hook, lambda: RUNS[run](*nets, [monitor]))
    nets[0].fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=[starter, monitor], **QUIET)
    assert counts(whole(monitor.report)) == ([0, 1], 4, 2, "finished")
    assert [utilcallbacks.load(record) for record in tmp_path.iterdir()] == [monitor.report]


def test_an_error_of_a_shared_callback_that_the_user_catches(keras, nets):
    failing = keras.callbacks.LambdaCallback()
    failing.on_test_begin = lambda logs=None: 1 / 0
    starter = at(
        keras, "on_epoch_end", lambda: caught(nets[1].evaluate, X, Y, callbacks=[failing], **QUIET)
    )
    monitor = GPUMonitor(trace_ops=False)
    nets[0].fit(X, Y, epochs=2, callbacks=[failing, starter, monitor], **QUIET)
    assert counts(whole(monitor.report)) == ([0, 1], 4, 0, "finished")


def test_a_model_that_catches_the_errors_of_its_validation(keras):
    class Forgiving(keras.Sequential):
        def evaluate(self, *args, **kwargs):
            with contextlib.suppress(ZeroDivisionError):
                return super().evaluate(*args, **kwargs)
            return {}

    monitor = GPUMonitor(trace_ops=False)
    failing = type("Failing", (keras.callbacks.Callback,), {"on_test_begin": lambda *_: 1 / 0})()
    callbacks = keras.callbacks.CallbackList(
        [monitor, failing], add_history=True, model=(net := compiled(keras, Forgiving))
    )
    net.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=callbacks, **QUIET)
    assert counts(whole(monitor.report)) == ([0, 1], 4, 2, "finished")


def test_the_users_code_is_called_no_more_often(keras):
    class Batches(keras.utils.Sequence):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return X, Y

    def calls_with(monitors):
        calls = Counter()
        net = compiled(keras, spy(keras.Sequential, calls, "metrics"))
        data = spy(Batches, calls, "__len__", "__getitem__")
        callbacks = [spy(keras.callbacks.Callback, calls, "on_epoch_end")(), *monitors]
        net.fit(data(), epochs=2, validation_data=data(), callbacks=callbacks, verbose=0)
        return calls

    monitor = GPUMonitor(trace_ops=keras.backend.backend() != "torch")
    assert calls_with([monitor]) - calls_with([]) == {}
    assert [one.batches for one in whole(monitor.report).run.pipelines.values()] == [2, 2]


def test_a_wrapped_hook_keeps_its_keywords_and_its_result(keras, nets):
    class Bar(keras.callbacks.ProgbarLogger):
        def on_epoch_end(self, epoch, logs=None, note=None):
            seen.append(sorted(logs))
            logs["added"] = 1.0
            return note

    seen = []
    bar = Bar()
    starter = at(keras, "on_train_end", lambda: seen.append(bar.on_epoch_end(0, logs={}, note=7)))
    own = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update({"gpu/own": 1}))
    history = nets[0].fit(X, Y, callbacks=[own, bar, starter, GPUMonitor(trace_ops=False)], **QUIET)
    assert seen == [["gpu/own", "loss", "mae"], [], 7]
    assert {"added", "gpu/weights_on_gpu_pct"} < history.history.keys()


def test_a_forked_worker_has_no_wrapper(keras, nets):
    def left():
        return ours_on(nets[0], starter), monitor.report is None

    seen = []
    monitor = GPUMonitor(trace_ops=False)
    starter = at(keras, "on_epoch_end", lambda: seen.extend([left(), in_a_fork(left)]))
    nets[0].fit(X, Y, callbacks=[starter, monitor], **QUIET)
    assert {"train_function", "on_epoch_end"} < set(seen[0][0]) and seen[1] == ([], True)


WEIGHTS = "gpu/weights_on_gpu_pct"


@pytest.mark.parametrize(
    ("saved", "separator"),
    [
        ("epoch,loss,mae,val_loss,val_mae\r\n0,9,9,NA,NA\r\n", ","),
        (f"epoch;{WEIGHTS};gpu/power_w;loss;mae\n0;9;9;9;9\n", ";"),
        (f"\ufeffmae\tepoch\tnote\tloss\t{WEIGHTS}\r\n9\t0\tcafé\t9\t9", "\t"),
        ('"epoch", "loss"\n0,9\n', ","),
    ],
    ids=["none of ours", "some of ours", "from a spreadsheet", "quoted"],
)
def test_a_resumed_csv_file_keeps_its_columns(keras, nets, saved, separator, tmp_path):
    file = tmp_path / "log.csv"
    file.write_bytes(saved.encode())
    callbacks = [keras.callbacks.CSVLogger(file, separator, True), GPUMonitor(trace_ops=False)]
    history = nets[0].fit(X, Y, initial_epoch=1, epochs=3, callbacks=callbacks, **QUIET).history
    assert file.read_bytes().startswith(saved.encode())
    with file.open(encoding="utf-8-sig", newline="") as lines:
        header, _, *rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    known = history | {"epoch": [1, 2]}
    assert rows == [[str(known.get(name, ["NA"] * 2)[row]) for name in header] for row in (0, 1)]


def test_a_metric_that_a_resumed_file_has_no_column_for_is_named(keras, nets, tmp_path, caplog):
    file = tmp_path / "log.csv"
    file.write_text("epoch,loss\n0,9\n")
    callbacks = [keras.callbacks.CSVLogger(file, append=True), GPUMonitor(trace_ops=False)]
    nets[0].fit(X, Y, epochs=2, callbacks=callbacks, **QUIET)
    assert caplog.text.count("has no column for mae. Start a new file") == 1


def test_a_csv_file_that_began_empty_is_resumed_with_other_metrics(keras, nets, tmp_path):
    file = tmp_path / "log.csv"
    losses = []
    file.touch()
    for metrics in ("core", "all", "none"):
        logger = keras.callbacks.CSVLogger(file, append=True)
        callbacks = [GPUMonitor(metrics=metrics, trace_ops=False), logger]
        losses += nets[0].fit(X, Y, callbacks=callbacks, **QUIET).history["loss"]
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert [float(row["loss"]) for row in rows] == losses
    assert [row[WEIGHTS] == "NA" for row in rows] == [False, False, True]
    assert not any(None in row or None in row.values() for row in rows)


def test_under_a_header_that_is_not_keras_s_the_rows_are_as_without(keras, nets, tmp_path):
    file = tmp_path / "log.csv"
    file.write_text("My first run\n")
    callbacks = [keras.callbacks.CSVLogger(file, append=True), GPUMonitor(trace_ops=False)]
    history = nets[0].fit(X, Y, epochs=2, callbacks=callbacks, **QUIET).history
    rows = [line.removesuffix(",NA,NA") for line in file.read_text().splitlines()[1:]]
    assert rows == [f"{n},{history['loss'][n]},{history['mae'][n]}" for n in (0, 1)]
    assert len(history[WEIGHTS]) == 2
