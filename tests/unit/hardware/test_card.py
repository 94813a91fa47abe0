"""One card's readings, through the real pynvml."""

import re
from pathlib import Path

import pytest

from utilcallbacks.hardware.card import GpuReader
from utilcallbacks.hardware.machine import survey
from utilcallbacks.hardware.vendors import open_backend
from utilcallbacks.records.placement import Device

CODES = [*range(1, 30), 999]
SOURCE = (Path(__file__).parents[3] / "tools/simgpu/nvml.c").read_text()
SYMBOLS = sorted(set(re.findall(r"\bnvml[A-Z]\w+(?=\()", SOURCE)))


def read(nvml, index=0, **device):
    backend = open_backend()
    try:
        machine = survey(backend)
        reader = GpuReader(
            backend,
            Device("cuda:0", **device or {"uuid": nvml.uuid(index)}),
            interval=0.2,
            detailed=True,
        )
        for _ in range(3):
            reader.read()
        reader.close()
        return machine, reader
    finally:
        backend.close()


def test_the_card_is_found_by_identity(nvml):
    nvml.put("count", 3)
    nvml.put("2.used", 3 << 30)
    _, reader = read(nvml, 2)
    assert (reader.card.index, reader.card.guessed) == (2, False)
    assert reader.latest.used_bytes == 3 << 30


def test_the_mask_is_a_last_resort_and_a_guess(nvml, monkeypatch):
    nvml.put("count", 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    _, reader = read(nvml, cuda_ordinal=1)
    assert (reader.card.index, reader.card.guessed) == (1, True)


def test_a_card_that_nvml_lacks_is_none_of_the_others(nvml):
    _, reader = read(nvml, uuid=nvml.uuid(5), cuda_ordinal=0)
    assert reader.card.index is None
    assert reader.latest is None


def test_every_call_may_fail_with_every_code(nvml):
    references, failed = nvml.get("refcount"), set()
    for symbol in (symbol for symbol in SYMBOLS if symbol != "nvmlShutdown"):
        for code in CODES:
            nvml.reset()
            nvml.put("used", 1 << 30)
            nvml.put(f"fail.{symbol}", code)
            _, reader = read(nvml)
            assert reader.latest is None or reader.latest.used_bytes != 0
            failed |= {symbol} if nvml.get(f"calls.{symbol}") else set()
    assert {"nvmlInitWithFlags", "nvmlDeviceGetUtilizationRates", "nvmlDeviceGetSamples"} <= failed
    assert nvml.get("refcount") == references


def test_garbage_is_no_reading(nvml):
    for key in ("gpu", "temp", "clock", "power"):
        nvml.put(key, 0xFFFFFFF0)
    nvml.put("used", 1 << 60)
    nvml.put("badname", 1)
    _, reader = read(nvml)
    latest = reader.latest
    assert (latest.used_bytes, latest.clock_mhz, latest.temperature_c, latest.power_w) == (
        None,
    ) * 4
    assert set(reader.card.unreadable) == {"utilization", "memory"}


@pytest.mark.parametrize(("reasons", "abnormal"), [(0x1, 0), (0x4, 0), (0x24, 0x20)])
def test_idling_and_a_power_cap_are_normal(nvml, reasons, abnormal):
    nvml.put("reasons", reasons)
    assert read(nvml)[1].latest.throttle_reasons == abnormal


def test_later_on_memory_is_read_less_often_while_it_stands_still(nvml, monkeypatch):
    monkeypatch.setattr("utilcallbacks.hardware.card.CLOSELY_FOR_S", 0)
    backend, seen = open_backend(), []
    reader = GpuReader(backend, Device("cuda:0", uuid=nvml.uuid(0)), interval=0.2, detailed=False)
    for used in [1] * 7 + list(range(2, 9)):
        nvml.put("used", used << 28)
        reader.read()
        seen.append(reader.latest.used_bytes >> 28)
    backend.close()
    assert seen == [1] * 9 + [4, 5, 6, 7, 8]


def test_a_slowdown_that_flickers_is_read_at_every_tick(nvml, monkeypatch):
    backend, seen = open_backend(), []
    with monkeypatch.context() as settled:
        settled.setattr("utilcallbacks.hardware.card.CLOSELY_FOR_S", 0)
        reader = GpuReader(
            backend, Device("cuda:0", uuid=nvml.uuid(0)), interval=0.2, detailed=False
        )
    flicker = [0x20, 0, 0, 0] * 5
    for reasons in flicker:
        nvml.put("reasons", reasons)
        reader.read()
        seen.append(reader.latest.throttle_reasons)
    backend.close()
    assert seen == flicker
