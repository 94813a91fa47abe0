"""Tests of hand-written loops that hold for Keras on every backend. A bed imports them."""

import copy
import gc
import pickle
import time
import weakref

import keras
import pytest

from tests.integration.kit import find, warnings, whole
from tests.integration.kit_keras import BACKEND, Batches, arrays, model
from tests.integration.kit_time import about, blamed, in_virtual_time, silent
from utilcallbacks.keras import GPUMonitor, LoopMonitor

GPU_S = 0.1
has_gpu = pytest.mark.skipif(BACKEND == "jax", reason="JAX has no simulated GPU")


def loop(monitor, step, data, epochs=1):
    """Call `step` with each batch, and return the report."""
    with monitor:
        for _ in range(epochs):
            for batch in monitor.epoch(data):
                step(*batch)
    return whole(monitor.report)


def generated(count, seconds=0.0):
    batch = arrays(1)
    for _ in range(count):
        time.sleep(seconds)
        yield batch


class Bounded(Batches):
    """An older Keras's `PyDataset` has no `__iter__`, and would be indexed for ever."""

    def __iter__(self):
        return (self[index] for index in range(len(self)))


def faults(report):
    """The warnings that do not depend on how fast the machine is."""
    return [code for code in warnings(report) if code.startswith(("cpu-", "slow-path"))]


def values(variables):
    return [keras.ops.convert_to_numpy(variable).tolist() for variable in variables]


@has_gpu
@in_virtual_time
def test_train_on_batch_and_test_on_batch():
    net = model(GPU_S)
    rows = []
    with LoopMonitor(net, log=rows.append) as monitor:
        for _ in range(2):
            for x, y in monitor.epoch(generated(14)):
                net.train_on_batch(x, y)
            for x, y in monitor.validation(generated(2)):
                net.test_on_batch(x, y)
    silent(whole(monitor.report))
    assert monitor.report.verdict.ran_on == "gpu"
    assert len(rows) == 2
    assert rows[1]["gpu/step_ms"] == pytest.approx(1000 * GPU_S, rel=0.02)
    assert rows[1]["gpu/util_pct"] > 90
    assert rows[1]["gpu/mem_peak_mib"] > 0
    assert rows[1]["gpu/weights_on_gpu_pct"] == rows[1]["gpu/ops_on_gpu_pct"] == 100


@in_virtual_time
@pytest.mark.parametrize(
    "data", [lambda: generated(16, 0.3), lambda: Bounded(16, 0.3, workers=4)], ids=["gen", "py"]
)
def test_slow_input_is_named_with_no_advice_that_only_fit_follows(data, nvml):
    if BACKEND == "jax":
        nvml.put("count", 0)
    net = model(GPU_S)
    finding = blamed(loop(LoopMonitor(net), net.train_on_batch, data()), "input-bound")
    assert BACKEND == "jax" or "time.sleep" in finding.source  # stacks are sampled beside a GPU
    assert "workers=" not in finding.advice
    assert finding.cost == about(1 if BACKEND == "jax" else 0.75)


def test_a_loop_that_counts_its_steps_has_no_figure_for_input():
    net = model()
    with LoopMonitor(net) as monitor:
        for _ in monitor.epoch(range(6)):
            net.train_on_batch(*arrays(1))
    assert whole(monitor.report).epochs[0].metrics["gpu/input_wait_pct"] is None


def test_train_on_batch_gives_the_same_weights_with_and_without_the_monitor():
    def outcome(is_watched):
        keras.utils.set_random_seed(0)
        net = model(between=[keras.layers.Dropout(0.3), keras.layers.BatchNormalization()])
        if is_watched:
            loop(LoopMonitor(net), net.train_on_batch, generated(6))
        else:
            for batch in generated(6):
                net.train_on_batch(*batch)
        return values([*net.variables, *net.optimizer.variables])

    assert outcome(True) == outcome(False)


def test_several_models_are_counted_together():
    nets = [model(), model()]
    report = loop(LoopMonitor(nets), lambda *b: [n.train_on_batch(*b) for n in nets], generated(4))
    assert report.run.placement.weights == sum(net.count_params() for net in nets)
    assert faults(report) == []


def test_a_kept_monitor_holds_no_model_and_can_be_copied():
    net = model()
    monitor = LoopMonitor(net)
    loop(monitor, lambda *batch, net=net: net(batch[0]), generated(4))
    alive = weakref.ref(net)
    del net
    gc.collect()
    assert alive() is None
    for twin in (copy.deepcopy(monitor), pickle.loads(pickle.dumps(monitor))):
        assert len(twin.report.epochs) == 1


def test_what_is_no_model_or_optimizer_is_refused():
    with pytest.raises(TypeError, match=r"keras\.Model"):
        LoopMonitor("model")
    with pytest.raises(TypeError, match="Keras optimizer"):
        LoopMonitor(model(), "adam")


def by_hooks(net, data):
    """Train as Keras's guides do in a loop of their own, and return the report."""
    monitor = GPUMonitor()
    callbacks = keras.callbacks.CallbackList([monitor], model=net)
    callbacks.on_train_begin()
    callbacks.on_epoch_begin(0)
    for step, batch in enumerate(data):
        callbacks.on_train_batch_begin(step)
        callbacks.on_train_batch_end(step, net.train_on_batch(*batch, return_dict=True))
    callbacks.on_epoch_end(0, {})
    callbacks.on_train_end()
    return whole(monitor.report)


@has_gpu
@in_virtual_time
def test_a_callback_list_that_is_driven_by_hand():
    report = by_hooks(model(GPU_S), generated(20))
    silent(report)
    assert report.epochs[0].metrics["gpu/step_ms"] == pytest.approx(1000 * GPU_S, rel=0.02)
    report = by_hooks(model(GPU_S), generated(20, 0.3))
    assert report.epochs[0].metrics["gpu/input_wait_pct"] is None
    assert "time.sleep" in find(report, "host-code").source
