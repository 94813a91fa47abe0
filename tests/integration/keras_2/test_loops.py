"""Hand-written loops over Keras 2's models."""

import numpy as np
import tensorflow as tf

from tests.integration.keras_2.keras_2_kit import keras
from tests.integration.kit import warnings, whole
from utilcallbacks.keras import LoopMonitor


def test_a_tape_step_and_train_on_batch_in_one_loop():
    nets = [keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]) for _ in range(2)]
    nets[0].compile("sgd", "mse")
    optimizer = keras.optimizers.Adam()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((nets[1](x) - y) ** 2)
        weights = nets[1].trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    with LoopMonitor(nets, optimizer) as monitor:
        for batch in monitor.epoch([(np.ones((8, 4), "f"), np.ones((8, 2), "f"))] * 5):
            nets[0].train_on_batch(*batch)
            step(*batch)
    report = whole(monitor.report)
    assert "cpu-op" not in str(warnings(report))
    assert report.run.placement.weights == 20
    assert report.epochs[0].metrics["gpu/ops_on_gpu_pct"] == 100
