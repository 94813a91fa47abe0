"""NVIDIA's backend, through the real pynvml and the simulated driver."""

import re
from contextlib import closing
from pathlib import Path

import pytest

from utilcallbacks.hardware.machine import survey
from utilcallbacks.hardware.nvidia import NvidiaBackend
from utilcallbacks.hardware.reader import GpuReader
from utilcallbacks.records.gpus import ThrottleReason
from utilcallbacks.records.placement import Device

pytestmark = pytest.mark.usefixtures("clock")

CODES = [*range(1, 30), 999]
SOURCE = (Path(__file__).parents[3] / "tools/simgpu/nvml.c").read_text()
SYMBOLS = sorted(set(re.findall(r"\bnvml[A-Z]\w+(?=\()", SOURCE)))


def read(**identity):
    """Survey the machine, and return a reader that has taken three readings."""
    with closing(NvidiaBackend()) as backend:
        survey(backend)
        device = Device("cuda:0", **identity)
        with closing(GpuReader(backend, device, interval=0.2, detailed=True)) as reader:
            for _ in range(3):
                reader.read()
    return reader


def test_the_gpu_is_found_by_identity(nvml):
    nvml.put("count", 3)
    nvml.put("2.used", 3 << 30)
    reader = read(uuid=nvml.uuid(2))
    assert (reader.gpu.index, reader.gpu.guessed) == (2, False)
    assert reader.latest.used_bytes == 3 << 30


def test_the_mask_is_a_last_resort_and_a_guess(nvml, monkeypatch):
    nvml.put("count", 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    reader = read(cuda_ordinal=1)
    assert (reader.gpu.index, reader.gpu.guessed) == (1, True)


def test_a_gpu_that_nvml_lacks_is_none_of_the_others(nvml):
    reader = read(uuid=nvml.uuid(5), cuda_ordinal=0)
    assert reader.gpu.index is None
    assert reader.latest is None


def test_another_vendors_device_is_left_alone(nvml):
    assert read(cuda_ordinal=0).gpu.index == 0
    assert read(cuda_ordinal=0, nvidia=False).gpu.index is None


def test_every_call_may_fail_with_every_code(nvml):
    references = nvml.get("refcount")
    failed = set()
    for symbol in (symbol for symbol in SYMBOLS if symbol != "nvmlShutdown"):
        for code in CODES:
            nvml.reset()
            nvml.put("used", 1 << 30)
            nvml.put(f"fail.{symbol}", code)
            reader = read(uuid=nvml.uuid(0))
            assert reader.latest is None or reader.latest.used_bytes != 0
            if not nvml.get(f"calls.{symbol}"):
                break  # so its other codes make no difference either
            failed.add(symbol)
    assert {"nvmlInitWithFlags", "nvmlDeviceGetUtilizationRates", "nvmlDeviceGetSamples"} <= failed
    assert nvml.get("refcount") == references


def test_garbage_is_no_reading(nvml):
    for key in ("gpu", "temp", "clock", "power"):
        nvml.put(key, 0xFFFFFFF0)
    nvml.put("used", 1 << 60)
    nvml.put("badname", 1)
    reader = read(uuid=nvml.uuid(0))
    latest = reader.latest
    assert {latest.used_bytes, latest.clock_mhz, latest.temperature_c, latest.power_w} == {None}
    assert set(reader.gpu.unreadable) == {"utilization", "memory"}


@pytest.mark.parametrize(
    ("bits", "reasons", "recorded"),
    [
        pytest.param(0x01, ThrottleReason.NONE, 0, id="idle"),
        pytest.param(0x04, ThrottleReason.NONE, 0, id="power cap"),
        (0x24, ThrottleReason.SOFTWARE_THERMAL, 0x20),
        (0x48, ThrottleReason.HARDWARE_THERMAL | ThrottleReason.HARDWARE_SLOWDOWN, 0x48),
        (0x80, ThrottleReason.POWER_BRAKE, 0x80),
    ],
)
def test_only_abnormal_clock_events_are_throttling(nvml, bits, reasons, recorded):
    nvml.put("reasons", bits)
    assert read(uuid=nvml.uuid(0)).latest.throttle_reasons == reasons == recorded


def test_each_mig_slice_opens_again_by_its_device(nvml):
    nvml.put("mig", 2)
    nvml.put("slice.1.total", 2 << 30)
    with closing(NvidiaBackend()) as backend:
        slices = backend.open_index(0).partitions()
        devices = [handle.as_device(f"slice {number}") for number, handle in slices.items()]
        gpus = [backend.open(device).describe(device) for device in devices]
    assert [(gpu.mig, gpu.total_bytes) for gpu in gpus] == [(True, 4 << 30), (True, 2 << 30)]
