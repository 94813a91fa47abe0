"""Hand-written loops over a Keras model on TensorFlow."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from tests.integration.keras_loops import *  # noqa: F403
from tests.integration.keras_loops import GPU_S, by_hooks, faults, loop, values
from tests.integration.kit import find, whole
from tests.integration.kit_keras import BATCH, arrays, model
from tests.integration.kit_time import blamed, in_virtual_time, silent
from utilcallbacks.keras import LoopMonitor

eager_and_traced = pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function], ids=["eager", "graph"]
)


def tape_step(net, optimizer):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((net(x, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
        return loss

    return step


def trained(net, wrap, data, epochs=1):
    optimizer = keras.optimizers.Adam()
    return loop(LoopMonitor(net, optimizer), wrap(tape_step(net, optimizer)), data, epochs)


def dataset(count):
    return tf.data.Dataset.from_tensor_slices(arrays(count)).batch(BATCH)


class OnCpu(keras.layers.Layer):
    def call(self, x):
        with tf.device("CPU"):
            return tf.tanh(x)


@in_virtual_time
@eager_and_traced
def test_a_healthy_tape_loop(wrap):
    report = trained(model(GPU_S), wrap, dataset(12), epochs=2)
    silent(report)
    metrics = report.epochs[1].metrics
    assert metrics["gpu/step_ms"] == pytest.approx(1000 * GPU_S, rel=0.02)
    assert metrics["gpu/util_pct"] > 90
    assert metrics["gpu/weights_on_gpu_pct"] == metrics["gpu/ops_on_gpu_pct"] == 100
    assert not report.run.unseen


@in_virtual_time
@eager_and_traced
def test_a_slow_tf_data_pipeline(wrap):
    def prepare(x):
        time.sleep(0.3)
        return x

    def in_python(x, y):
        return tf.ensure_shape(tf.numpy_function(prepare, [x], x.dtype), x.shape), y

    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False  # no thread works ahead
    report = trained(model(GPU_S), wrap, dataset(16).map(in_python).with_options(options))
    assert "numpy_function" in find(report, "input-bound").source
    assert report.verdict.bottleneck == "input-bound"
    assert report.epochs[0].metrics["gpu/input_wait_pct"] > 65


@pytest.mark.parametrize("kind", ["eager", "graph", "warm graph", "train_on_batch", "hooks"])
def test_an_op_on_the_cpu_is_named(kind):
    net = model(between=[OnCpu(name="stray")])
    step = net.train_on_batch if kind == "train_on_batch" else tape_step(net, net.optimizer)
    step = tf.function(step) if "graph" in kind else step
    if kind == "warm graph":
        step(*arrays(1))
    report = (
        by_hooks(net, dataset(5)) if kind == "hooks" else loop(LoopMonitor(net), step, dataset(5))
    )
    finding = find(report, "cpu-op")
    assert (finding.layer, finding.source) == ("stray", "return tf.tanh(x)")
    assert 50 < report.epochs[0].metrics["gpu/ops_on_gpu_pct"] < 100


def test_an_eager_op_beside_a_graph_is_named():
    net = model()
    graph = tf.function(tape_step(net, net.optimizer))

    def step(x, y):
        loss = graph(x, y)
        with tf.device("CPU"):
            tf.linalg.matmul(net.weights[0], net.weights[0] * loss)

    report = loop(LoopMonitor(net), step, dataset(5))
    assert "tf.linalg.matmul" in find(report, "cpu-op").source


def test_each_of_two_functions_has_its_own_ops():
    nets = [model(), model(between=[OnCpu(name="stray")])]
    steps = [tf.function(tape_step(net, net.optimizer)) for net in nets]
    report = loop(LoopMonitor(nets), lambda *batch: [step(*batch) for step in steps], dataset(5))
    assert faults(report) == ["cpu-op/pinned"]
    assert find(report, "cpu-op").layer == f"{nets[1].name}/stray"


def test_a_function_that_a_step_calls_twice_counts_twice():
    net = model()
    step = tf.function(tape_step(net, net.optimizer))
    once = loop(LoopMonitor(net), step, dataset(3))
    twice = loop(LoopMonitor(net), lambda *batch: [step(*batch), step(*batch)], dataset(3))
    assert twice.run.traces["train"].gpu_ops == 2 * once.run.traces["train"].gpu_ops > 0


def test_a_concrete_function_is_said_to_be_unseen():
    net = model()
    step = tf.function(tape_step(net, net.optimizer)).get_concrete_function(*next(iter(dataset(1))))
    report = loop(LoopMonitor(net), step, dataset(5))
    assert "Not seen: ops inside the tf.functions" in " ".join(str(report).split())
    assert "of ops" not in report.verdict.summary


def test_a_warm_function_that_takes_the_model_as_an_argument():
    net = model()
    step = tf.function(lambda net, x, y: tape_step(net, net.optimizer)(x, y))
    step(net, *next(iter(dataset(1))))
    traces = step.experimental_get_tracing_count()
    report = loop(LoopMonitor(net), lambda x, y: step(net, x, y), dataset(5))
    assert faults(report) == []
    assert step.experimental_get_tracing_count() == traces


def test_the_state_of_an_optimizer_that_the_model_does_not_hold():
    net = model()
    optimizer = keras.optimizers.Adam()
    report = loop(LoopMonitor(net, optimizer), tape_step(net, optimizer), dataset(4))
    assert "weights 1.3 KiB, gradients 1.3 KiB, optimizer 2.7 KiB" in str(report)


@in_virtual_time
def test_a_function_that_is_traced_for_each_new_shape():
    net = model()

    @tf.function(autograph=False)
    def step(x):
        time.sleep(0.2)
        return net(x)

    data = [(np.ones((size, 16), "f"),) for size in range(1, 14)]
    blamed(loop(LoopMonitor(net), step, data), "recompiling/retrace")


@eager_and_traced
def test_a_tape_loop_is_the_same_with_and_without_the_monitor(wrap):
    def outcome(is_watched):
        keras.utils.set_random_seed(0)
        net = model(between=[keras.layers.Dropout(0.3), keras.layers.BatchNormalization()])
        step = wrap(tape_step(net, net.optimizer))
        data = dataset(4).shuffle(4)
        if is_watched:
            loop(LoopMonitor(net), step, data, epochs=2)
        else:
            for batch in (*data, *data):
                step(*batch)
        traces = step.experimental_get_tracing_count() if wrap is tf.function else None
        return values(net.variables), traces

    assert outcome(True) == outcome(False)


def test_a_graph_trace_that_the_first_step_begins_is_left_to_the_user():
    net = model()
    step = tf.function(tape_step(net, net.optimizer))
    with LoopMonitor(net) as monitor:
        for index, batch in enumerate(monitor.epoch(dataset(5))):
            if index == 0:
                tf.summary.trace_on(graph=True)
            step(*batch)
            if index == 1:
                graphs = context.export_run_metadata().function_graphs
                tf.summary.trace_off()
    assert any("MatMul" in str(each.pre_optimization_graph) for each in graphs)
    assert whole(monitor.report).epochs[0].metrics["gpu/ops_on_gpu_pct"] == 100


@pytest.mark.parametrize("iterate", [iter, tf.data.Dataset.as_numpy_iterator])
def test_the_pipeline_behind_an_iterator_is_read(iterate):
    report = trained(model(), tf.function, iterate(dataset(4)))
    assert report.run.pipeline("train").batch_size == BATCH


def distributed(data):
    return tf.distribute.MirroredStrategy(["GPU:0"]).experimental_distribute_dataset(data)


@pytest.mark.parametrize("prepare", [lambda data: data, distributed], ids=["plain", "distributed"])
def test_wrapped_data_goes_into_a_function_as_the_data_itself(prepare, caplog):
    data = prepare(tf.data.Dataset.range(8, output_type=tf.float32).batch(2))

    def total(batches):
        result = 0.0
        for batch in batches:
            result += tf.reduce_sum(batch)
        return result

    whole_pass = tf.function(total)
    one_step = tf.function(lambda iterator: tf.reduce_sum(next(iterator)))
    with LoopMonitor(model()) as monitor:
        for _ in range(2):
            wrapped = monitor.epoch(data)
            assert whole_pass(wrapped) == 28
            assert tf.function(lambda: total(wrapped))() == 28  # noqa: B023
            assert tf.function(lambda: total(monitor.epoch(data)))() == 28
            iterator = iter(wrapped)
            assert [one_step(iterator) for _ in range(4)] == [1, 5, 9, 13]
    assert whole_pass.experimental_get_tracing_count() == 1
    assert one_step.experimental_get_tracing_count() == 1
    assert caplog.text.count("iterated inside a tf.function") == 1


def test_a_loop_under_a_strategy(caplog):
    strategy = tf.distribute.MirroredStrategy(["GPU:0"])
    with strategy.scope():
        net = model()
    on_replica = tape_step(net, net.optimizer)
    step = tf.function(lambda *batch: strategy.run(on_replica, batch))
    report = loop(LoopMonitor(net), step, strategy.experimental_distribute_dataset(dataset(5)), 2)
    assert faults(report) == []
    assert report.epochs[1].metrics["gpu/ops_on_gpu_pct"] == 100
    assert report.run.pipeline("train").kind == "tf.data"
    assert "inside a tf.function" not in caplog.text
