"""Memory and uncounted ops, with CUDA's own allocator and graphs."""

import pytest
import torch

from tests.integration.kit import find, untimed_warnings, whole
from tests.integration.kit_lightning import Net, fit
from tools.device import gpu
from utilcallbacks.lightning import GPUMonitor

pytestmark = pytest.mark.gpu

MIB = 1 << 20


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def test_a_request_beyond_a_cap_names_the_cap():
    monitor = GPUMonitor()
    with pytest.raises(torch.OutOfMemoryError):
        fit(Net(0, lambda *_: gpu.set_memory_limit(1024 * MIB) or block(2048)), monitor=monitor)
    finding = find(whole(monitor.report), "out-of-memory")
    assert untimed_warnings(monitor.report) == ["out-of-memory"]
    assert "2.0 GiB more was asked for, under a cap of 1.0 GiB" in finding.message
    assert "set_per_process_memory_fraction" in finding.advice


def test_the_headroom_is_under_the_cap():
    gpu.set_memory_limit(1024 * MIB)
    torch.cuda.reset_peak_memory_stats()
    report = fit(Net(0, lambda *_: block(300)), 5)
    peak = torch.cuda.max_memory_allocated() / MIB
    assert report.memory.headroom_mib == pytest.approx(1024 - peak, abs=1)


def test_a_traced_step_has_its_exact_peak_under_a_higher_counter():
    """The softmax's result lives only inside the call."""
    logits, labels = torch.ones(1024, 4096, device="cuda"), torch.zeros(1024).long().cuda()
    net = Net(0, lambda *_: torch.nn.functional.cross_entropy(logits, labels))
    torch.cuda.reset_peak_memory_stats()
    exact = fit(net, 5).epochs[0].metrics["gpu/mem_peak_mib"]
    block(900)
    assert fit(net, 5).epochs[0].metrics["gpu/mem_peak_mib"] == pytest.approx(exact, abs=1)


def test_a_reset_in_each_step_loses_no_peak():
    def after(module, loss):
        block(300 if module.global_step == 4 else 1)
        torch.cuda.reset_peak_memory_stats()

    assert fit(Net(0, after), 6).epochs[0].metrics["gpu/mem_peak_mib"] > 300


def test_a_graphs_replay_is_said_not_to_be_counted():
    graph, x = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
    with torch.cuda.graph(graph):
        x.add_(1)
    report = fit(Net(0, lambda *_: graph.replay()), 5)
    assert report.ops_not_counted == "graph replays"
    assert "Not seen: ops in replayed CUDA graphs" in report.verdict.summary
