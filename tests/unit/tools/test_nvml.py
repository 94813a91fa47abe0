"""The simulated NVML, through the real pynvml."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest

from tools.simgpu import nvml

MIB = 1 << 20


@pytest.fixture(autouse=True)
def gpu():
    nvml.reset()
    pynvml.nvmlInit()
    yield pynvml.nvmlDeviceGetHandleByIndex(0)
    nvml.reset()
    pynvml.nvmlShutdown()


def memory(handle):
    return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)


def history(handle):
    return pynvml.nvmlDeviceGetSamples(handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, 0)[1]


def test_in_mig_mode_the_frameworks_uuid_names_a_slice(gpu):
    nvml.put("mig", 2)
    with pytest.raises(pynvml.NVMLError_NotFound):
        pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{nvml.uuid(0)}")
    ours = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{nvml.uuid(0)}")
    assert pynvml.nvmlDeviceIsMigDeviceHandle(ours)
    assert not pynvml.nvmlDeviceIsMigDeviceHandle(gpu)
    assert pynvml.nvmlDeviceGetMigMode(gpu) == [1, 1]
    parent = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(ours)
    assert pynvml.nvmlDeviceGetUUID(parent) == pynvml.nvmlDeviceGetUUID(gpu)
    assert pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu) == 7
    with pytest.raises(pynvml.NVMLError_NotFound):
        pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 2)


def test_a_slice_has_memory_and_no_utilization(gpu):
    nvml.put("mig", 2)
    nvml.put("used", 700 * MIB)
    nvml.put("slice.1.total", 2048 * MIB)
    first, second = (pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, i) for i in range(2))
    assert (memory(first).used, memory(first).total) == (700 * MIB, 4096 * MIB)
    assert (memory(second).used, memory(second).total) == (0, 2048 * MIB)
    with pytest.raises(pynvml.NVMLError_NoPermission):
        memory(gpu)
    for handle in (gpu, first):
        for query in (pynvml.nvmlDeviceGetUtilizationRates, history):
            with pytest.raises(pynvml.NVMLError_NotSupported):
                query(handle)


def test_a_gpu_with_unified_memory(gpu):
    for key, value in {"name": "NVIDIA Thor", "unified": 1, "zero": 1, "gpu": 90}.items():
        nvml.put(key, value)
    assert pynvml.nvmlDeviceGetName(gpu) == nvml.name(0) == "NVIDIA Thor"
    assert pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu == 0
    with pytest.raises(pynvml.NVMLError_NotSupported):
        memory(gpu)


def test_history_faults(gpu):
    nvml.put("skew", -3600 * 10**6)
    assert history(gpu)[-1].timeStamp / 1e6 == pytest.approx(time.time() - 3600, abs=30)
    nvml.put("sparse", 1)
    with pytest.raises(pynvml.NVMLError_NotFound):
        history(gpu)
    nvml.put("gpu", 40)
    assert {sample.sampleValue.uiVal for sample in history(gpu)} == {40}


def test_two_processes_share_a_gpu(gpu):
    for key, value in {"gpu": 100, "used": 700 * MIB, "foreign": 300 * MIB}.items():
        nvml.put(key, value)
    nvml.put_processes(0, [nvml.Process(), nvml.Process(pid=7, util=57)])
    shares = {p.pid: p.smUtil for p in pynvml.nvmlDeviceGetProcessUtilization(gpu, 0)}
    assert shares == {os.getpid(): 43, 7: 57}
    held = [p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
    assert held == [700 * MIB, 300 * MIB]
    assert memory(gpu).used == 1000 * MIB


@pytest.mark.parametrize(("key", "value"), [("wddm", 1), ("procmem", nvml.NOT_AVAILABLE)])
def test_a_process_without_a_memory_reading(gpu, key, value):
    nvml.put("nproc", 1)
    nvml.put(key, value)
    assert pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)[0].usedGpuMemory is None


def test_reset_restores_the_defaults_and_keeps_the_reference(gpu):
    references = nvml.get("refcount")
    for key, value in {"count": 4, "name": "Other", "fail.nvmlDeviceGetCount_v2": 15}.items():
        nvml.put(key, value)
    nvml.reset()
    assert nvml.get("refcount") == references
    assert (pynvml.nvmlDeviceGetCount(), pynvml.nvmlDeviceGetName(gpu)) == (1, "Simulated GPU")


def _follow_and_reset():
    class Device:
        sim_busy_seconds = ctypes.CFUNCTYPE(ctypes.c_double)(lambda: 0.0)
        sim_live_bytes = ctypes.CFUNCTYPE(ctypes.c_double)(lambda: 100.0 * MIB)

    nvml.follow(Device, 2)
    while not nvml.get("2.used"):
        time.sleep(0.02)
    nvml.put("foreign", 50 * MIB)
    nvml.reset()
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(2)
    listed = len(pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    print(pynvml.nvmlDeviceGetName(gpu), memory(gpu).used // MIB, listed, flush=True)
    os._exit(0)  # the driver's thread must not call the gauges while Python shuts down


def test_reset_keeps_the_followed_gpu_and_the_environment():
    """In a process of its own, since following has no undo."""
    script = "from tests.unit.tools.test_nvml import _follow_and_reset; _follow_and_reset()"
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "SIMGPU_NVML": "name=NVIDIA GB10"},
        text=True,
        timeout=60,
    )
    assert printed.strip() == "NVIDIA GB10 700 1"
