"""`evaluate` and `predict` are runs of their own, on every backend."""

import keras
import numpy as np
import pytest

from tests.integration.kit import ours_on, whole
from tests.integration.kit_keras import BACKEND, BATCH, arrays, fit, model
from utilcallbacks import load
from utilcallbacks.keras import GPUMonitor

each_task = pytest.mark.parametrize("task", ["evaluate", "predict"])


def run(net, task, callbacks, steps=6, verbose=0):
    data = arrays(steps)[: 2 if task == "evaluate" else 1]
    return getattr(net, task)(*data, batch_size=BATCH, verbose=verbose, callbacks=callbacks)


@each_task
def test_a_pass_has_its_log_and_report_and_the_same_result(task, caplog):
    net = model()
    monitor = GPUMonitor()
    result = run(net, task, [monitor], verbose=1)
    np.testing.assert_array_equal(result, run(net, task, []))
    report = whole(monitor.report)
    assert (report.task, report.outcome, len(report.epochs)) == (task, "finished", 1)
    assert report.run.warm_up.steps + report.run.steady.steps == 6
    if BACKEND != "jax":
        assert report.verdict.ran_on == "gpu"
        assert report.epochs[0].metrics["gpu/ops_on_gpu_pct"] == 100
    assert caplog.messages[0].startswith(f"{task.removesuffix('e')}ing on ")
    assert f"{task} | " in caplog.text
    assert not ours_on(net)


@each_task
def test_a_pass_that_fails(task):
    class Fails(keras.callbacks.Callback):
        def on_test_batch_begin(self, batch, logs=None):
            assert batch < 4

        on_predict_batch_begin = on_test_batch_begin

    monitor = GPUMonitor()
    with pytest.raises(AssertionError):
        run(model(), task, [Fails(), monitor])
    assert (monitor.report.task, monitor.report.outcome) == (task, "failed")


def test_one_monitor_follows_a_fit_and_the_passes_after_it():
    net = model()
    monitor = GPUMonitor()
    fitted = fit(net, monitor=monitor, validation_data=arrays(2), epochs=2)
    assert monitor.reports == {"fit": fitted}
    for task in ("evaluate", "predict"):
        run(net, task, [monitor])
    assert {task: len(report.epochs) for task, report in monitor.reports.items()} == {
        "fit": 2,
        "evaluate": 1,
        "predict": 1,
    }


def test_a_name_labels_the_log_and_the_record(tmp_path, caplog):
    report = fit(monitor=GPUMonitor(name="fold 3", output_dir=tmp_path))
    assert {text.startswith("fold 3: ") for text in caplog.messages} == {True}
    assert report.name == load(report.path).name == "fold 3"
