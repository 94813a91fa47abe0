"""Findings about time for Keras on torch."""

import time

import keras
import torch
from torch.utils.data import DataLoader

from tests.integration.kit_keras import Batches, fit, model
from tests.integration.kit_time import blamed, needs_two_cores, silent
from tests.integration.kit_time_keras import *  # noqa: F403
from tests.integration.kit_time_keras import GPU_S


class Prepared(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self.batches = Batches(count, seconds)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


@needs_two_cores
def test_a_dataloader_gets_a_dataloaders_advice():
    report = fit(model(GPU_S), DataLoader(Prepared(16, 0.12), batch_size=None))
    assert "num_workers=" in blamed(report, "input-bound/no-workers").advice


@needs_two_cores
def test_several_steps_an_execution():
    report = fit(model(GPU_S, steps_per_execution=2), Batches(20, 0.12))
    assert blamed(report, "input-bound/no-workers").cost > 0.4


def test_numpy_in_a_custom_loss():
    def loss(wanted, got):
        if got.device.type != "meta":
            errors = keras.ops.convert_to_numpy(got - wanted)
            time.sleep(0.06 + 0 * float(errors.sum()))
        return keras.ops.mean(keras.ops.square(got - wanted))

    net = model(GPU_S)
    net.compile("sgd", loss)
    assert blamed(fit(net, 16), "host-code").source.startswith("time.sleep")


def test_host_code_behind_queued_kernels_costs_nothing():
    class Waits(keras.layers.Layer):
        def call(self, x):
            time.sleep(0.03)
            return x

    net = model(0.08)
    net.add(Waits())
    net.compile("sgd", "mse")
    silent(fit(net, 18))
