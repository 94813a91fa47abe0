"""`validate`, `test` and `predict` are runs of their own."""

import pytest
import torch

import utilcallbacks
from tests.integration.kit import find, ours_on, untimed_warnings, whole
from tests.integration.kit_lightning import Net, loader, trainer
from tests.integration.kit_time import blamed, in_virtual_time, printed, silent
from tools.device import gpu
from utilcallbacks.lightning import GPUMonitor

each_task = pytest.mark.parametrize("task", ["validate", "test", "predict"])


class Inference(Net):
    def validation_step(self, batch, index):
        gpu.launch(self.gpu_s)
        output = self(batch)
        return self.after(output) if self.after else output

    test_step = predict_step = validation_step


def run(task, model, data, monitor=None, **options):
    monitor = monitor or GPUMonitor()
    runner = trainer([monitor], limit_val_batches=1.0, **options)
    result = getattr(runner, task)(model, data)
    assert not ours_on(runner.profiler, runner._logger_connector)
    return whole(monitor.report), result


@each_task
@in_virtual_time
def test_a_healthy_pass(task, caplog):
    report, _ = run(task, Inference(0.05), loader(40, 0.04))
    (epoch,) = report.epochs
    assert (report.task, report.outcome, report.verdict.ran_on) == (task, "finished", "gpu")
    assert epoch.metrics["gpu/ops_on_gpu_pct"] == 100
    if task != "predict":  # Lightning waits for each prediction, so the loader is not hidden
        silent(report)
        assert epoch.metrics["gpu/step_ms"] == pytest.approx(50, abs=1)
    assert f"{task.removesuffix('e')}ing on sim:0" in caplog.messages[0]
    assert f"{task} | GPU " in caplog.text


@each_task
@in_virtual_time
def test_a_slow_loader(task, caplog):
    report, _ = run(task, Inference(0.01), loader(40, 0.05))
    assert blamed(report, "input-bound/no-workers").cost == pytest.approx(0.82, abs=0.03)
    assert printed(caplog) == ["input-bound", "verdict"]


@each_task
def test_an_op_on_the_cpu(task):
    def on_cpu(output):
        return torch.fft.fft2(output.expand(8, 512).cpu()).abs().to(output.device)

    report, _ = run(task, Inference(0, on_cpu), loader(8))
    assert untimed_warnings(report) == ["cpu-op/cpu-inputs"]
    assert "fft2" in find(report, "cpu-op").source


@in_virtual_time
def test_a_pass_covers_the_work_that_it_leaves_in_the_queue():
    report, _ = run("test", Inference(0.1), loader(30))
    silent(report)
    assert report.verdict.ran_on == "gpu"
    assert report.epochs[0].metrics["gpu/step_ms"] == pytest.approx(100)
    assert "busy 100% of 3.0 s" in report.verdict.summary


def test_predictions_are_the_same():
    model = Inference(0)
    expected = trainer([]).predict(model, loader(6))
    assert torch.equal(torch.cat(run("predict", model, loader(6))[1]), torch.cat(expected))


@each_task
def test_a_pass_that_fails(task):
    monitor = GPUMonitor()
    with pytest.raises(ZeroDivisionError):
        run(task, Inference(0, lambda output: 1 / 0), loader(4), monitor)
    assert (monitor.report.task, monitor.report.outcome) == (task, "failed")


def test_the_fits_report_record_and_metrics_stay_within_reach(tmp_path):
    monitor = GPUMonitor(output_dir=tmp_path)
    runner = trainer([monitor], epochs=2)
    runner.fit(Inference(0), loader(5))
    fitted = monitor.report
    assert runner.test(Inference(0), loader(5)) == [{}]
    assert monitor.reports == {"fit": fitted, "test": monitor.report}
    assert utilcallbacks.load(tmp_path) == fitted
    assert utilcallbacks.load(monitor.report.path).task == "test"


def test_a_name_labels_the_log_and_the_record(tmp_path, caplog):
    report, _ = run("test", Inference(), loader(6), GPUMonitor(name="fold 3", output_dir=tmp_path))
    assert {text.startswith("fold 3: ") for text in caplog.messages} == {True}
    assert report.name == utilcallbacks.load(report.path).name == "fold 3"
