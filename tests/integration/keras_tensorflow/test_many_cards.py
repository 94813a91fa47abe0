"""One process and two simulated cards. The count is fixed at start-up, so it is another process."""

import json
import pickle

import pytest

from tests.integration.kit import find, run_script, warnings, whole

SCRIPT = """
    import logging, pickle
    from tools.simgpu import nvml, tf_device

    tf_device.install(pool=True, follow_each=True)
    import tensorflow as tf

    for card in tf.config.list_physical_devices("GPU"):  # a cap of 90% of each card
        cap = tf.config.LogicalDeviceConfiguration(memory_limit=0.9 * (nvml.TOTAL_BYTES >> 20))
        tf.config.set_logical_device_configuration(card, [cap])
    from tests.integration.kit_keras import fit, model
    from utilcallbacks.keras import GPUMonitor

    with tf.device("GPU:1"):  # on CUDA, TensorFlow takes its pool on every card that it sees
        tf.fill([8], 1.0) + 1
    reports = {"one": fit(model(0.05), 40)}
    strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        net = model(0.05)
    reports["mirrored"] = fit(net, 30, GPUMonitor(metrics="all"), epochs=2)
    with open("reports.pickle", "wb") as file:
        pickle.dump(reports, file)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cards")
    done = run_script(folder, SCRIPT, SIMGPU_COUNT="2", KERAS_BACKEND="tensorflow")
    assert done.returncode == 0, done.stderr
    log = [line for line in done.stderr.splitlines() if line.startswith("utilcallbacks")]
    return pickle.loads((folder / "reports.pickle").read_bytes()), log


def test_a_cap_on_memory_and_one_card_at_full_use(run):
    """The fifth founding case: the busy card is fine, and the idle one is the finding."""
    report = whole(run[0]["one"])
    assert report.run.util_pct > 75
    assert warnings(report) == ["gpus-unused"]
    unused = find(report, "gpus-unused")
    assert "GiB on card 1 " in unused.message
    assert "a cap on it does not limit how busy" in unused.message
    assert "MirroredStrategy" in unused.advice
    assert (report.verdict.ran_on, report.verdict.bottleneck) == ("gpu", None)


def test_mirrored_strategy_uses_both(run):
    reports, log = run
    report = whole(reports["mirrored"])
    assert not {"gpus-unused", "cpu-op", "cpu-tensor"} & {f.code for f in report.findings}
    assert report.run.placement.devices == ("GPU:0", "GPU:1")
    metrics = report.epochs[-1].metrics
    cards = metrics["gpu/0/util_pct"], metrics["gpu/1/util_pct"]
    assert min(cards) > 20
    assert metrics["gpu/util_pct"] == pytest.approx(sum(cards) / 2, abs=1e-3)
    assert any(f"(lowest {min(cards):.0f}%, GPU:" in line for line in log)
    assert json.dumps(report.to_dict())
