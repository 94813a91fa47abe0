"""A driver that lacks NVML's newer functions. The library is loaded once, so this has a process."""

from tests.integration.kit import run_script

SCRIPT = """
    import pytest
    from tests.integration.kit import warnings
    from tests.virtual.clock import VirtualClock
    from tests.virtual.fake_torch import FakeTorch
    from tools.simgpu import nvml

    nvml.put("gpu", 97)
    nvml.put("used", 600 << 20)
    clock = VirtualClock()
    clock.install(pytest.MonkeyPatch())
    torch = FakeTorch(clock)
    report = torch.fit(lambda: torch.launch(0.1), metrics="all")
    metrics = report.epochs[0].metrics
    print(round(metrics["gpu/util_pct"]), metrics["gpu/mem_device_mib"] >= 600, warnings(report))
"""


def test_utilization_and_memory_are_still_read(tmp_path):
    done = run_script(tmp_path, SCRIPT, SIMGPU_OLD_DRIVER="1")
    assert done.stdout == "97 True []\n", done.stderr
