"""Layers that Accelerate keeps off the GPU: left there by a device map, or offloaded on purpose."""

import pytest
import torch

from tests.integration.kit import find, untimed_warnings, whole
from tests.marks import needs
from tools.device import DEVICE
from utilcallbacks.records.units import size
from utilcallbacks.torch import GPUMonitor

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from tests.integration.transformers.trainer_kit import train  # noqa: E402

pytestmark = needs("accelerate", "1.2", "has not been tried")
GPU = f"{DEVICE}:0"
LAYER_BYTES = 4 * (64 * 64 + 64)


def layers():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))


def evaluate(model, batch, fault=lambda h: h):
    with GPUMonitor(model) as monitor:
        for _ in monitor.epoch(range(6)):
            fault(model(batch))
    return whole(monitor.report)


def dispatched(*devices, **options):
    device_map = {str(index): device for index, device in enumerate(devices)}
    return accelerate.dispatch_model(layers(), device_map, offload_dir="disk", **options)


def test_layers_on_the_cpu_and_on_disk_are_named_with_their_bytes():
    report = evaluate(dispatched(GPU, "cpu", "cpu", "disk"), torch.ones(4, 64, device=GPU))
    assert untimed_warnings(report) == ["cpu-tensor/device-map"]
    places = "32.5 KiB of weights on the CPU (1-2) and 16.2 KiB of weights on disk (3)"
    assert places in find(report, "cpu-tensor").message
    assert not [finding for finding in report.findings if finding.cause == "offload"]
    assert report.epochs[0].metrics["gpu/weights_on_gpu_pct"] == 25
    assert report.run.placement.weights == LAYER_BYTES


def test_a_hook_that_loads_a_whole_block_is_read_too():
    model = torch.nn.Sequential(layers(), layers())
    accelerate.dispatch_model(model, {"0": GPU, "1": "cpu"}, preload_module_classes=["Sequential"])
    (stray,) = evaluate(model, torch.ones(4, 64, device=GPU)).run.placement.strays
    assert (stray.layer, stray.bytes, stray.on_disk) == ("1", 4 * LAYER_BYTES, False)


def test_a_model_that_fitted_is_silent():
    model = dispatched(GPU, GPU, GPU, GPU, force_hooks=True)
    report = evaluate(model, torch.ones(4, 64, device=GPU))
    assert (report.run.placement.on_gpu_pct, untimed_warnings(report)) == (100, [])


def test_a_model_with_nothing_on_the_gpu_is_not_told_to_move():
    report = evaluate(dispatched("cpu", "cpu", "disk", "disk"), torch.ones(4, 64))
    assert report.verdict.ran_on == "cpu"
    finding = find(report, "gpu-not-used/not-selected")
    assert "32.5 KiB of weights on disk (2-3)" in finding.message
    assert 'device_map={"": 0}' in finding.advice


def test_reading_loads_nothing(monkeypatch):
    model = dispatched(GPU, "cpu", "cpu", "disk")
    monkeypatch.delattr(accelerate.utils.OffloadedWeightsLoader, "__getitem__")
    with GPUMonitor(model) as monitor:
        list(monitor.epoch([0]))
    assert whole(monitor.report).run.placement.cpu_bytes == 3 * LAYER_BYTES


@pytest.mark.parametrize("place", ["the CPU", "disk"])
def test_offloading_that_was_asked_for_is_one_info_and_hides_no_fault(place):
    if place == "disk":
        model = accelerate.disk_offload(layers(), "disk", GPU)
    else:
        model = accelerate.cpu_offload(layers(), GPU)
    report = evaluate(model, torch.ones(4, 64, device=GPU), lambda h: h.cpu().cumsum(1).to(GPU))
    assert untimed_warnings(report) == ["cpu-op/cpu-inputs"]
    assert f"65.0 KiB is offloaded to {place}" in find(report, "cpu-op/offload").message


def test_a_tied_weight_counts_once_though_the_hooks_untie_it():
    model = layers()
    model[1].weight = model[0].weight
    report = evaluate(accelerate.cpu_offload(model, GPU), torch.ones(4, 64, device=GPU))
    assert report.run.placement.weights == LAYER_BYTES - 64 * 64


@pytest.mark.gpu
def test_an_automatic_map_under_the_trainer_and_its_advice(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    sizes = {"n_positions": 8, "n_embd": 32, "n_layer": 6, "n_head": 2, "vocab_size": 32}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained("saved")
    load = transformers.AutoModelForCausalLM.from_pretrained

    model = load("saved", device_map="auto", max_memory={0: "200KiB", "cpu": "1GiB"})
    left = sum(weight.nbytes for weight in model.parameters() if weight.is_meta)
    report = train(model)
    assert untimed_warnings(report) == ["cpu-tensor/device-map"]
    assert (
        f"{size(left)} of weights on the CPU (transformer.h." in find(report, "cpu-tensor").message
    )
    assert report.run.placement.weights == model.num_parameters()

    for advised in ("auto", {"": 0}):
        report = train(load("saved", device_map=advised))
        assert (report.run.placement.on_gpu_pct, untimed_warnings(report)) == (100, [])
