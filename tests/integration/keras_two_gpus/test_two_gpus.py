"""One process with two GPUs, of which it uses one or both."""

import json

import pytest
import tensorflow as tf

from tests.integration.keras_tensorflow import ops_kit
from tests.integration.kit import find, warnings
from tests.integration.kit_keras import arrays, fit, model
from utilcallbacks.keras import GPUMonitor

pytestmark = pytest.mark.usefixtures("virtual_time")


def mirrored():
    strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
    assert strategy.num_replicas_in_sync == 2
    return strategy.scope()


def test_a_cap_on_memory_and_one_gpu_at_full_use():
    """The busy GPU is fine, and the idle one is the finding."""
    report = fit(model(0.1), 40)
    assert report.run.util_pct > 75
    assert warnings(report) == ["gpus-unused"]
    unused = find(report, "gpus-unused")
    assert "GiB on card 1 " in unused.message
    assert "a cap on it does not limit how busy" in unused.message
    assert "MirroredStrategy" in unused.advice
    assert (report.verdict.ran_on, report.verdict.bottleneck) == ("gpu", None)


def test_mirrored_strategy_uses_both(caplog):
    with mirrored():
        net = model(0.1)
    report = fit(net, 12, GPUMonitor(metrics="all"), epochs=2, validation_data=arrays(1))
    ops_kit.assert_clean(report)
    assert "gpus-unused" not in {finding.code for finding in report.findings}
    assert report.run.placement.devices == ("GPU:0", "GPU:1")
    assert report.memory.weights_mib == pytest.approx(
        2 * report.run.placement.gpu_bytes / 2**20, abs=1e-5
    )
    metrics = report.epochs[-1].metrics
    each = metrics["gpu/0/util_pct"], metrics["gpu/1/util_pct"]
    assert min(each) > 20
    assert metrics["gpu/util_pct"] == pytest.approx(sum(each) / 2, abs=1e-3)
    assert f"(lowest {min(each):.0f}%, GPU:" in caplog.text
    assert json.dumps(report.to_dict())


def pinned(h):
    with tf.device("CPU"):
        return tf.tanh(h)


def test_a_fault_in_two_replicas_is_one_finding():
    with mirrored():
        net = ops_kit.around(pinned)
    finding = ops_kit.only(ops_kit.fit(net, validate=True), "cpu-op/pinned")
    assert (finding.layer, finding.source) == ("block/custom", "return tf.tanh(h)")
