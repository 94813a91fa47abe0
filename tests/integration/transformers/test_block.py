"""A hand-written loop's `with` block round `trainer.train()`, in which no loader is wrapped."""

from tests.integration.kit import find, whole
from tests.integration.kit_time import in_virtual_time, silent
from tests.integration.transformers.trainer_kit import Net, Tokens, make, on_the_cpu
from utilcallbacks.torch import GPUMonitor


def in_a_block(model, data):
    trainer = make(model, data, gradient_accumulation_steps=2)
    with GPUMonitor(model) as monitor:
        trainer.train()
    return whole(monitor.report)


@in_virtual_time
def test_it_names_a_cpu_op_and_a_slow_loader():
    report = in_a_block(Net(0.02, on_the_cpu), Tokens(80, 0.06))
    assert "cumsum" in find(report, "cpu-op").source
    assert find(report, "input-bound/no-workers").severity == "warning"


@in_virtual_time
def test_its_healthy_twin_is_silent():
    report = in_a_block(Net(0.04), Tokens(80))
    silent(report)
    assert report.run.traces["train"].gpu_ops > 0
