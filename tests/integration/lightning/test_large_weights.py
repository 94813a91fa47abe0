"""Weights that are not what they seem. The stand-ins have the attributes of their library's source.

The tests with a `needs` mark run the library itself.
"""

import gc
import types
from collections import Counter, OrderedDict

import pytest
import torch
from torch import nn

from tests.integration.kit import find, spy, untimed_warnings, whole
from tests.integration.kit_lightning import Net, fit, paced
from tests.marks import needs, not_on_simcuda
from tools.device import DEVICE, gpu
from utilcallbacks.records.units import MIB
from utilcallbacks.torch import GPUMonitor

WEIGHTS = 16 * 16 + 16 + 16 + 1
WIDE = 512  # bitsandbytes pages the state of a weight with 100,000 numbers or more
BITSANDBYTES = needs("bitsandbytes", "0.48", "runs only on CUDA")
TORCHAO = needs("torchao", "0.14", "has other names")


@pytest.fixture(autouse=True)
def nothing_is_downloaded(monkeypatch):
    """bitsandbytes looks for kernels on the Hub as it is imported."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def placement_of(model, optimizer=None):
    with GPUMonitor(model, optimizer) as monitor:
        for _ in monitor.epoch([0]):
            pass
    return whole(monitor.report).run.placement


def train(model, optimizer):
    with GPUMonitor(model, optimizer) as monitor:
        for batch in monitor.epoch([torch.ones(4, WIDE, device=DEVICE)] * 6):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return whole(monitor.report)


def on_gpu(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def with_weight(weight):
    layer = nn.Module()
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


class Zero3(Net):
    """Rank 0 of two: each weight is empty, and half of it is kept on `device`."""

    def __init__(self, device=DEVICE):
        super().__init__()
        self.automatic_optimization = False
        self.kept_on = device

    def on_fit_start(self):
        for weight in self.parameters():
            weight.ds_numel = weight.numel()
            weight.ds_tensor = torch.zeros(-(-weight.numel() // 2), device=self.kept_on)
            weight.data = on_gpu(0)

    def training_step(self, batch, index):
        gpu.launch(0.02)
        paced(self, batch.sum())


def test_zero_3_has_its_weights_and_the_gpus_figures():
    report = fit(Zero3())
    placement = report.run.placement
    assert (placement.weights, placement.shard_weights) == (WEIGHTS, 145)
    assert placement.gpu_bytes == placement.held.gradient_bytes == 4 * 145
    assert report.verdict.ran_on == "gpu"
    assert {"gpu/step_ms", "gpu/mem_peak_mib"} <= set(report.epochs[0].metrics)


def test_zero_3_with_offloaded_weights_is_one_info():
    report = fit(Zero3("cpu"))
    assert "580 B is offloaded to the CPU" in find(report, "cpu-op/offload").message
    assert (report.verdict.ran_on, untimed_warnings(report)) == ("gpu", [])


def test_zero_3_weights_on_nvme_count_though_their_shard_is_empty():
    layer = with_weight(on_gpu(0))
    layer.weight.ds_numel = 64
    layer.weight.ds_tensor = torch.empty(0)
    vars(layer.weight.ds_tensor).update(ds_numel=32, final_location="nvme")
    (stray,) = placement_of(layer).strays
    assert (stray.bytes, stray.offloaded, stray.on_disk) == (128, True, True)


def test_no_weight_is_looked_up_as_that_would_gather_it():
    calls = Counter()
    layer = nn.Linear(4, 4).to(DEVICE)
    layer._parameters = spy(OrderedDict, calls, "__getitem__", "items")(layer._parameters)
    assert placement_of(layer).weights == 20
    assert not calls


@pytest.mark.parametrize("offloads", [False, True])
def test_deepspeeds_optimizer_counts_with_its_master_weights(offloads):
    layer = with_weight(on_gpu(64, dtype=torch.bfloat16))
    master = torch.zeros(32, device="cpu" if offloads else DEVICE)
    inner = torch.optim.SGD([master], momentum=0.9)
    inner.state[master]["momentum_buffer"] = master.clone()
    layer.weight._zero_optimizer = types.SimpleNamespace(
        optimizer=inner,
        single_partition_of_fp32_groups=[master],
        cpu_offload=offloads,
        partition_gradients=True,
        partition_size=[32],
        gradient_accumulation_dtype=torch.bfloat16,
    )
    placement = placement_of(layer, inner)
    held = placement.held
    assert (held.optimizer_bytes, held.gradient_bytes) == ((0, 0) if offloads else (256, 64))
    assert [(s.bytes, s.offloaded) for s in placement.strays] == [(256, True)] * offloads


def test_an_offloaded_optimizer_does_not_put_a_model_on_the_gpu():
    """DeepSpeed trains on the CPU where it finds no GPU, whatever its config says."""
    layer = with_weight(torch.zeros(64))
    layer.weight._zero_optimizer = types.SimpleNamespace(
        single_partition_of_fp32_groups=[torch.zeros(64)], cpu_offload=True
    )
    with GPUMonitor(layer) as monitor:
        list(monitor.epoch([0]))
    assert whole(monitor.report).verdict.ran_on == "cpu"


@pytest.mark.parametrize("is_paged", [True, False])
def test_state_that_says_it_is_on_the_cpu_is_a_fault_unless_it_is_paged(is_paged):
    class Paged(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_train_start(self):
            state = torch.zeros(16, 16, dtype=torch.uint8)
            state.is_paged = is_paged
            self.trainer.optimizers[0].state[self.body.weight]["state1"] = state

    report = fit(Paged(0))
    assert untimed_warnings(report) == ([] if is_paged else ["cpu-tensor/optimizer-state"])
    assert report.memory.optimizer_mib == pytest.approx(is_paged * 256 / MIB, abs=1e-6)
    assert report.run.placement.held.optimizer_bytes == 0  # the allocator does not have it


def test_a_4_bit_weight_counts_its_numbers_and_its_scales():
    layer = with_weight(on_gpu(2048, 1, dtype=torch.uint8))
    layer.weight.quant_state = types.SimpleNamespace(
        shape=torch.Size((64, 64)),
        absmax=on_gpu(64, dtype=torch.uint8),
        code=on_gpu(16),
        state2=types.SimpleNamespace(absmax=on_gpu(1), code=on_gpu(256)),
    )
    placement = placement_of(layer)
    assert (placement.weights, placement.gpu_bytes) == (4096, 2048 + 64 + 4 * (16 + 1 + 256))
    assert placement.shard_weights is None


@pytest.mark.parametrize("has_run", [False, True])
def test_an_8_bit_weight_counts_its_scales(has_run):
    layer = with_weight(on_gpu(64, 64, dtype=torch.int8))
    layer.state = types.SimpleNamespace(SCB=on_gpu(64) if has_run else None)
    layer.weight.SCB = None if has_run else on_gpu(64)
    placement = placement_of(layer)
    assert (placement.weights, placement.gpu_bytes) == (4096, 4096 + 256)


def test_a_subclass_counts_what_it_wraps_and_none_of_its_code_runs():
    calls = []

    class Packed(torch.Tensor):
        def __tensor_flatten__(self):
            calls.append("flatten")

        @classmethod
        def __torch_dispatch__(cls, function, *_, **__):
            calls.append(function)

    weight = torch.Tensor._make_wrapper_subclass(Packed, (64, 64), device=on_gpu(1).device)
    weight.codes = on_gpu(2048, dtype=torch.uint8)
    weight.scales = on_gpu(64)
    layer = nn.Module()
    layer._parameters["weight"] = weight
    placement = placement_of(layer)
    assert (placement.weights, placement.gpu_bytes, calls) == (4096, 2048 + 256, [])


def four_bits():
    from bitsandbytes.nn import Linear4bit

    return Linear4bit(WIDE, WIDE, bias=False, quant_type="nf4")


def eight_bits():
    from bitsandbytes.nn import Linear8bitLt

    return Linear8bitLt(WIDE, WIDE, bias=False, has_fp16_weights=False)


def torchao_int8():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = nn.Linear(WIDE, WIDE, bias=False)
    quantize_(layer, Int8WeightOnlyConfig())
    return layer


def quanto_int8():
    from optimum.quanto import freeze, qint8, quantize

    layers = nn.Sequential(nn.Linear(WIDE, WIDE, bias=False))
    quantize(layers, weights=qint8)
    freeze(layers)
    return layers


OWN_KERNELS = not_on_simcuda("cannot run bitsandbytes's kernels")


@pytest.mark.parametrize(
    ("make", "bits"),
    [
        pytest.param(four_bits, 4, marks=[BITSANDBYTES, OWN_KERNELS]),
        pytest.param(eight_bits, 8, marks=[BITSANDBYTES, OWN_KERNELS]),
        pytest.param(torchao_int8, 8, marks=TORCHAO),
        pytest.param(quanto_int8, 8, marks=needs("optimum-quanto", "0.2", "has other names")),
    ],
)
def test_a_quantized_layer_takes_what_the_allocator_says(make, bits):
    allocated = torch.get_device_module(DEVICE).memory_allocated
    layer = make()
    gc.collect()
    before = allocated()
    layer.to(DEVICE)
    taken = allocated() - before
    placement = placement_of(layer)
    assert placement.weights == WIDE * WIDE
    assert WIDE * WIDE * bits / 8 < placement.gpu_bytes <= taken
    assert taken - placement.gpu_bytes <= 8 * 512  # blocks are rounded up, and tables are cached


@BITSANDBYTES
@OWN_KERNELS
@pytest.mark.gpu
def test_bitsandbytes_with_a_paged_optimizer_is_healthy():
    from bitsandbytes.optim import PagedAdamW8bit

    model = nn.Sequential(four_bits(), nn.Linear(WIDE, WIDE, bias=False)).to(DEVICE)
    report = train(model, PagedAdamW8bit(model[1].parameters()))
    assert report.run.placement.held.paged_bytes == 2 * WIDE * WIDE
    assert (report.verdict.ran_on, untimed_warnings(report)) == ("gpu", [])


@TORCHAO
@pytest.mark.gpu
def test_torchaos_offloaded_optimizer_is_one_info():
    from torchao.optim import CPUOffloadOptimizer

    model = nn.Linear(WIDE, WIDE).to(DEVICE)
    report = train(model, CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW))
    assert find(report, "cpu-op/offload").severity == "info"
    assert (report.verdict.ran_on, untimed_warnings(report)) == ("gpu", [])
