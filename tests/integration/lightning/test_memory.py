"""Memory that grows, fills the card or runs out."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.integration.kit import find, untimed_warnings, whole
from tests.integration.kit_lightning import Net, fit, loader
from tests.integration.lightning.memory_kit import (
    MIB,
    block,
    nothing_is_kept_from_the_last_test,  # noqa: F401
)
from tools.device import gpu
from utilcallbacks.lightning import GPUMonitor


def keeping(mib, keep=lambda kept, module: None):
    kept = []

    def after(module, loss):
        keep(kept, module)
        kept.append(block(mib))

    return Net(0, after)


def failing(net, **options):
    monitor = GPUMonitor()
    with pytest.raises(torch.OutOfMemoryError):
        fit(net, monitor=monitor, **options)
    return whole(monitor.report)


def test_growth_says_how_many_steps_are_left():
    gpu.set_memory_limit(1024 * MIB)
    report = fit(keeping(4), 40)
    assert untimed_warnings(report) == ["memory-growth"]
    left = re.search(r"about ([\d,]+) steps", find(report, "memory-growth").message)
    assert int(left[1]) == pytest.approx(1024 / 4 - 40, rel=0.15)


def test_growth_that_is_freed_each_epoch_warns_too():
    net = keeping(4, lambda kept, module: module.global_step % 20 or kept.clear())
    assert "freed at the end" in find(fit(net, 20, epochs=3), "memory-growth").message


@pytest.mark.parametrize(
    ("leaked_mib", "history", "warnings"),
    [(0, 50, []), (4, 50, ["memory-growth"]), (0, 10**6, ["memory-growth"])],
)
def test_lbfgs_history_that_fits_is_no_growth(leaked_mib, history, warnings):
    net = keeping(leaked_mib)
    net.body = torch.nn.Sequential(torch.nn.Linear(16, 2048), torch.nn.Linear(2048, 16))
    weight_bytes = sum(weight.nbytes for weight in net.parameters())

    class Filling(torch.optim.LBFGS):
        """Its history grows in every step, which otherwise depends on the numbers."""

        def step(self, closure):
            closure()
            state = self.state[self._params[0]]
            for name in ("old_dirs", "old_stps"):
                state.setdefault(name, []).append(self._gather_flat_grad())

    net.configure_optimizers = lambda: Filling(net.parameters(), history_size=history)
    report = fit(net, 40)
    assert untimed_warnings(report) == warnings
    assert report.run.placement.held.optimizer_bytes == 2 * 40 * weight_bytes


def test_growth_by_the_epoch():
    net = keeping(4, lambda kept, module: module.global_step % 5 and kept.pop())
    assert untimed_warnings(fit(net, 5, epochs=8)) == ["memory-growth"]


@pytest.mark.parametrize(
    "keep",
    [
        lambda kept, module: kept.clear(),
        lambda kept, module: len(kept) > 8 and kept.pop(0),
        lambda kept, module: len(kept) > 20 and kept.pop(0),
    ],
    ids=["nothing", "a-short-queue", "a-cache-of-one-epoch"],
)
def test_memory_that_levels_off_is_not_growth(keep):
    assert not untimed_warnings(fit(keeping(4, keep), 20, epochs=3))


@pytest.mark.usefixtures("virtual_time")
def test_a_warning_that_does_not_hold_is_taken_back(caplog):
    net = keeping(4, lambda kept, module: len(kept) > 19 and kept.pop(0))
    assert "memory-growth" not in untimed_warnings(fit(net, loader(20, 0.025), epochs=4))
    assert "WARNING [memory-growth]" in caplog.text
    assert "The memory-growth warning above did not hold" in caplog.messages[-1]


def test_growth_over_a_few_short_epochs():
    assert untimed_warnings(fit(keeping(8), 5, epochs=3)) == ["memory-growth"]


@pytest.mark.parametrize(("mib", "expected"), [(0.2, []), (8, ["memory-growth"])])
def test_growth_in_validation(mib, expected):
    gpu.set_memory_limit(2048 * MIB)
    net, kept = Net(0), []
    net.on_validation_batch_end = lambda *_: kept.append(block(mib))
    net.on_validation_end = kept.clear
    assert untimed_warnings(fit(net, 40, 20)) == expected


def test_a_list_of_losses_is_not_growth():
    assert not untimed_warnings(fit(keeping(1e-5), 40))


@pytest.mark.parametrize(("mib", "expected"), [(500, []), (1000, ["memory-pressure/nearly-full"])])
def test_a_nearly_full_gpu(mib, expected):
    gpu.set_memory_limit(1024 * MIB)
    assert untimed_warnings(fit(Net(0, lambda module, loss: block(mib)), 20)) == expected


def test_running_out_says_what_held_the_memory():
    gpu.set_memory_limit(1024 * MIB)
    net = Net(0, lambda module, loss: module.global_step > 4 and block(500))
    net.register_buffer("table", block(600))
    report = failing(net)
    finding = find(report, "out-of-memory")
    assert untimed_warnings(report) == ["out-of-memory"]
    assert "500.0 MiB more" in finding.message
    assert "weights 600.0 MiB" in finding.message
    assert finding.file == block.__code__.co_filename


def test_running_out_points_to_growth():
    gpu.set_memory_limit(1024 * MIB)
    assert untimed_warnings(failing(keeping(30), train=60)) == ["out-of-memory", "memory-growth"]


def test_running_out_points_to_fragmentation():
    gpu.set_memory_limit(1024 * MIB)
    gpu.set_caching(True)
    kept = []

    def after(module, loss):
        block(800)
        kept.append(block(12))

    report = failing(Net(0, after))
    assert untimed_warnings(report) == ["out-of-memory", "memory-pressure/fragmentation"]
    assert "expandable_segments" in find(report, "out-of-memory").advice
    assert re.search("in use of .* reserved", find(report, "memory-pressure").message)


def test_a_request_beyond_the_gpu_is_not_blamed_on_fragmentation():
    gpu.set_memory_limit(1024 * MIB)
    gpu.set_caching(True)
    block(800)
    _splits_the_segment = block(12)
    assert untimed_warnings(failing(Net(0, lambda module, loss: block(2048)))) == ["out-of-memory"]


@pytest.mark.usefixtures("virtual_time")
def test_a_spill_into_system_memory(nvml):
    nvml.put("wddm", 1)
    nvml.put("total", 1024 * MIB)
    kept = block(1100)
    report = fit(Net(0.02, lambda module, loss: kept), 20)
    assert untimed_warnings(report) == ["memory-pressure/spill"]
    assert "1 warning" in report.verdict.summary


@pytest.mark.parametrize(
    ("backend", "held_mib", "warns"),
    [("cuda", 6000, True), ("cuda", 700, False), ("cpu", 6000, False)],
)
@pytest.mark.usefixtures("virtual_time")
def test_a_second_framework_that_holds_the_gpu(nvml, monkeypatch, backend, held_mib, warns):
    """JAX has no simulated device, so its table of started backends is a stand-in."""
    bridge = SimpleNamespace(_backends={backend: None})
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    nvml.put("procmem", held_mib * MIB)
    report = fit(Net(0.02), 20)
    assert untimed_warnings(report) == ["memory-pressure/second-framework"] * warns
    if warns:
        assert "XLA_PYTHON_CLIENT_PREALLOCATE" in find(report, "memory-pressure").advice


def test_running_out_is_judged_by_the_figures_of_that_moment():
    """Afterwards the failed op's tensors are free, and the pool looks mostly unused."""
    gpu.set_memory_limit(1024 * MIB)
    gpu.set_caching(True)
    report = failing(Net(0, lambda module, loss: [block(400) for _ in range(3)]))
    assert untimed_warnings(report) == ["out-of-memory"]
    assert re.search(r"other tensors 8\d\d\.\d MiB", find(report, "out-of-memory").message)
