"""Time that goes to checkpoints, validation and garbage collections."""

import gc
import time

import pytest

from tests.integration.kit_time import about, blamed, silent


def fit_and_save(torch, steps, epochs, seconds):
    def save():
        torch.gpu.synchronize()
        with torch.monitor.phase("checkpoint", name="ModelCheckpoint"):
            time.sleep(seconds)

    return torch.fit(lambda: torch.launch(0.03), steps, epochs=epochs, after_epoch=save)


def test_a_checkpoint_after_each_short_epoch(torch):
    report = fit_and_save(torch, steps=10, epochs=20, seconds=0.2)
    assert blamed(report, "loop-overhead/checkpoint").cost == about(0.4)


def test_one_slow_checkpoint_is_not_a_habit(torch):
    silent(fit_and_save(torch, steps=35, epochs=1, seconds=0.6))


def fit_and_upload(torch, steps, epochs):
    """A callback works before and after the checkpoint that it writes."""

    def upload():
        torch.gpu.synchronize()
        with torch.monitor.phase("callback", name="Upload.on_train_epoch_end"):
            time.sleep(0.2)
            with torch.monitor.phase("checkpoint", name="save_checkpoint"):
                time.sleep(0.001)
            time.sleep(0.2)

    return torch.fit(lambda: torch.launch(0.03), steps, epochs=epochs, after_epoch=upload)


def test_a_pause_with_another_inside_it_counts_once(torch):
    finding = blamed(fit_and_upload(torch, steps=20, epochs=5), "loop-overhead/callback")
    assert "for 400 ms each time, 5 times so far" in finding.message


def test_so_one_of_them_is_not_a_habit(torch):
    silent(fit_and_upload(torch, steps=35, epochs=1))


def test_a_collection_in_each_step(torch):
    def step():
        torch.launch(0.025)
        gc.collect()

    with torch.clock.slow_collections(0.1):
        finding = blamed(torch.fit(step, 20), "loop-overhead/garbage-collection")
    assert finding.source == "gc.collect()"
    assert finding.cost == about(0.75)


def test_automatic_collections_of_a_large_heap(torch):
    def step():
        torch.launch(0.025)
        gc.set_threshold(100, 1, 1)
        litter = [[] for _ in range(20_000)]
        gc.set_threshold(*usual)
        litter.clear()

    usual = gc.get_threshold()
    with torch.clock.slow_collections(0.1):
        finding = blamed(torch.fit(step, 9), "loop-overhead/garbage-collection")
    assert "gc.freeze()" in finding.advice


def test_a_host_that_is_a_whole_epoch_ahead_gives_no_step_time_of_its_own(torch):
    report = torch.fit(lambda: torch.launch(0.1), 12)
    assert report.epochs[0].metrics["gpu/step_ms"] is None


def test_step_time_is_the_gpus_while_the_host_runs_ahead(torch):
    report = torch.fit(lambda: torch.launch(0.1), 40)
    assert report.epochs[0].metrics["gpu/step_ms"] == pytest.approx(100)
