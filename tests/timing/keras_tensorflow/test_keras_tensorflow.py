"""Keras on TensorFlow in real time, where a pipeline's own threads make batches ahead."""

import time

import tensorflow as tf

from tests.integration.kit import name
from tests.integration.kit_keras import BATCH, Batches, arrays, fit, model
from tests.integration.kit_time import blamed, needs_two_cores, said, silent
from tests.marks import needs
from tests.timing.real_work import compute


def prepared_in_python(count, work, **options):
    def stage(x, y):
        return tf.ensure_shape(tf.py_function(lambda x: work() or x, [x], x.dtype), x.shape), y

    data = tf.data.Dataset.from_tensor_slices(arrays(count)).batch(BATCH, drop_remainder=True)
    return data.map(stage, **options).prefetch(2)


@needs("keras", "3.16", "fetches in the graph")
def test_a_prefetched_pipeline_is_healthy_and_the_pool_is_explained():
    report = fit(model(0.2), prepared_in_python(10, lambda: time.sleep(0.05)))
    silent(report)
    assert report.epochs[0].metrics["gpu/input_wait_pct"] < 10
    (pool,) = report.findings
    assert (pool.code, pool.severity) == ("memory-preallocated", "info")
    assert "GiB up front" in pool.message
    assert "KiB in use" in pool.message
    assert "batch" not in said(pool)


def test_python_in_a_pipeline_that_is_parallel_already():
    data = prepared_in_python(20, lambda: compute(0.1), num_parallel_calls=2)
    finding = blamed(fit(model(0.01), data), "input-bound/python-in-pipeline")
    assert "parallel" not in said(finding)


@needs_two_cores
@needs("keras", "3.16", "fetches in the graph")
def test_a_full_gpu_that_idles_for_a_pydataset():
    report = fit(model(0.005), Batches(8, 0.35))
    assert [(name(finding), finding.severity) for finding in report.findings] == [
        ("input-bound/no-workers", "warning"),
        ("memory-preallocated", "info"),
    ]
    assert report.epochs[0].metrics["gpu/idle_pct"] > 40
    assert report.verdict.ran_on == "gpu"
    assert "CPU" not in report.verdict.summary
