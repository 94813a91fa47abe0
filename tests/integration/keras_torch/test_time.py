"""Findings about time for Keras on torch, in virtual time."""

import time

import h5py
import keras
import pytest
import torch
from torch.utils.data import DataLoader

from tests.integration.kit_keras import Batches, fit, model
from tests.integration.kit_time import about, blamed, needs_two_cores, said, silent
from tests.integration.kit_time_keras import *  # noqa: F403
from tests.integration.kit_time_keras import GPU_S
from tests.marks import needs
from tests.virtual.libraries import dispatch
from tools.device import gpu


class Prepared(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self.batches = Batches(count, seconds)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


@needs_two_cores
def test_a_dataloader_gets_a_dataloaders_advice():
    report = fit(model(GPU_S), DataLoader(Prepared(10, 0.3), batch_size=None))
    assert "num_workers=" in blamed(report, "input-bound/no-workers").advice


@needs_two_cores
@needs("keras", "3.16", "has one step at a time")
def test_several_steps_an_execution():
    report = fit(model(GPU_S, steps_per_execution=2), Batches(20, 0.3))
    assert blamed(report, "input-bound/no-workers").cost == about(0.75)


def test_numpy_in_a_custom_loss():
    def loss(wanted, got):
        if got.device.type != "meta":
            errors = keras.ops.convert_to_numpy(got - wanted)
            time.sleep(0.2 + 0 * float(errors.sum()))
        return keras.ops.mean(keras.ops.square(got - wanted))

    net = model(GPU_S)
    net.compile("sgd", loss)
    assert blamed(fit(net, 16), "host-code").source.startswith("time.sleep")


class Spends(keras.layers.Layer):
    def __init__(self, spend):
        super().__init__()
        self.spend = spend

    def call(self, x):
        self.spend()
        return x

    def compute_output_shape(self, shape):
        return shape


def test_host_code_behind_queued_kernels_costs_nothing():
    net = model(GPU_S)
    net.add(Spends(lambda: time.sleep(GPU_S / 2)))
    net.compile("sgd", "mse")
    silent(fit(net, 18))


def test_steps_that_take_longer_to_launch_than_to_run():
    layers = [keras.layers.Dense(4) for _ in range(40)]
    report = fit(model(GPU_S / 10, [*layers, Spends(lambda: dispatch(GPU_S))]), 18)
    finding = blamed(report, "small-steps")
    assert "steps_per_execution" in finding.advice
    assert "workers" not in said(finding)


@pytest.mark.simulated
@pytest.mark.parametrize("utilization", [False, True])
def test_without_a_stream_a_checkpoint_is_not_charged_with_queued_work(utilization, tmp_path):
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: gpu.launch(1)),
        keras.callbacks.ModelCheckpoint(tmp_path / "model.weights.h5", save_weights_only=True),
    ]
    with gpu.like_mps(utilization):
        silent(fit(model(GPU_S), 8, callbacks=callbacks, epochs=5))


@pytest.mark.simulated
@pytest.mark.parametrize("utilization", [False, True])
def test_without_a_stream_a_slow_write_is_still_found(utilization, monkeypatch, tmp_path):
    close = h5py.File.close
    monkeypatch.setattr(h5py.File, "close", lambda file: time.sleep(1) or close(file))
    checkpoint = keras.callbacks.ModelCheckpoint(
        tmp_path / "model.weights.h5", save_weights_only=True
    )
    with gpu.like_mps(utilization):
        report = fit(model(GPU_S), 8, callbacks=[checkpoint], epochs=5)
    blamed(report, "loop-overhead/checkpoint")
