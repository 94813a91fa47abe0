"""The survey, on the simulated NVML and a file tree that stands for the system's."""

import platform

import msgspec
import pytest

from tools.simgpu import nvml
from utilcallbacks.hardware.machine import VARIABLES, survey
from utilcallbacks.hardware.vendors import open_backend
from utilcallbacks.records.environment import ListedGpu, Machine

NO_DRIVER = {"fail.nvmlInitWithFlags": 9}


@pytest.fixture
def look(tmp_path, monkeypatch):
    for name in (*VARIABLES, "KUBERNETES_SERVICE_HOST", "container", "ENROOT_PID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-generic")
    nvml.reset()

    def look(keys=(), files=()):
        for key, value in dict(keys).items():
            nvml.put(key, value)
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        backend = open_backend()
        try:
            return survey(backend, tmp_path)
        finally:
            backend.close()

    yield look
    nvml.reset()


def pci(address, vendor, kind, **more):
    files = {"vendor": vendor, "class": kind, **more}
    return {f"sys/bus/pci/devices/0000:{address}/{name}": text for name, text in files.items()}


def test_gpus_and_driver(look):
    machine = look({"count": 2, "1.name": "Tesla K80", "1.major": 3, "1.minor": 7, "cuda": 11040})
    assert machine.cards == (ListedGpu("Simulated GPU", (8, 0)), ListedGpu("Tesla K80", (3, 7)))
    assert (machine.driver, machine.driver_cuda) == ("580.65.06", (11, 4))
    assert (machine.nvml_error, machine.container, machine.wsl) == (None, False, False)
    assert msgspec.json.decode(msgspec.json.encode(machine), type=Machine) == machine


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        ("", [False, False]),
        ("1", [False, True]),
        ("2,0", [False, False]),
        (f"GPU-{nvml.uuid(0)[:8]}", [True, False]),
        ("MIG-anything", [True, True]),
    ],
)
def test_the_mask(look, monkeypatch, mask, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    machine = look({"count": 2})
    assert [gpu.visible for gpu in machine.cards] == visible
    assert machine.variables == {"CUDA_VISIBLE_DEVICES": mask}


def test_a_failing_query_leaves_a_gap(look, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-f00d")
    fails = {"fail.nvmlDeviceGetCudaComputeCapability": 3, "fail.nvmlDeviceGetUUID": 999}
    assert look({"badname": 1, **fails}).cards == (ListedGpu(),)


def test_a_lost_gpu_is_the_drivers_error_only_if_none_is_left(look):
    lost = {"0.fail.nvmlDeviceGetHandleByIndex_v2": 15}
    assert look(lost).nvml_error == 15
    machine = look({"count": 2})
    assert (machine.nvml_error, len(machine.cards)) == (None, 1)


def test_without_a_driver_the_system_shows_the_gpu(look):
    files = pci("1a:00.0", "0x10de", "0x030200") | pci("1a:00.1", "0x10de", "0x040300")
    machine = look(NO_DRIVER, files)
    assert (machine.nvml_error, machine.nvidia_on_bus) == (9, 1)
    assert not (machine.nvidia_module or machine.nvidia_nodes)
    machine = look(files={"dev/nvidia0": "", "proc/driver/nvidia/version": ""})
    assert machine.nvidia_module and machine.nvidia_nodes


def test_an_empty_bus_differs_from_one_that_cannot_tell(look, monkeypatch):
    assert look(NO_DRIVER).nvidia_on_bus is None
    assert look(files=pci("00:00.0", "0x8086", "0x060000")).nvidia_on_bus == 0
    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    assert (look().wsl, look().nvidia_on_bus) == (True, None)


@pytest.mark.parametrize(
    ("files", "vendor"),
    [
        (pci("03:00.0", "0x1002", "0x030000", mem_info_vram_total=24 << 30), "AMD"),
        (pci("04:00.0", "0x1002", "0x030000", mem_info_vram_total=512 << 20), None),
        (pci("03:00.0", "0x8086", "0x030000"), "Intel"),
        (pci("00:02.0", "0x8086", "0x030000"), None),
        (pci("02:00.0", "0x1a03", "0x030000"), None),  # a server's console adapter
    ],
)
def test_other_vendors_gpus_count_and_integrated_graphics_do_not(look, files, vendor):
    assert look(NO_DRIVER, files).other_gpu == vendor


def test_apple_silicon(look, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert look(NO_DRIVER).other_gpu == "Apple"


@pytest.mark.parametrize(
    ("files", "container"),
    [
        ({".dockerenv": ""}, True),
        ({"run/.containerenv": ""}, True),
        ({"proc/1/cgroup": "0::/kubepods/burstable/pod1"}, True),
        ({"proc/1/cgroup": "0::/init.scope"}, False),
    ],
)
def test_containers(look, files, container):
    assert look(files=files).container is container
