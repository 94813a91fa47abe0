"""A lone process on a machine with more GPUs: `stray-context` and `gpus-unused`."""

import os
import subprocess
import sys

import pytest

from tests.integration.kit import find
from tests.integration.kit_lightning import Net, fit
from tests.integration.kit_time import in_virtual_time

pytestmark = in_virtual_time

ABOUT_GPUS = ("stray-context", "gpus-unused", "gpu-shared")
GIB = 1 << 30


def train():
    report = fit(Net(0.16, after=lambda net, loss: loss.item()), 10)
    return report, [(f.code, f.severity) for f in report.findings if f.code in ABOUT_GPUS]


def test_other_peoples_gpus_and_our_own_work_are_no_finding(nvml):
    nvml.put("count", 4)
    nvml.put("1.gpu", 100)
    nvml.put_processes(1, [nvml.Process(pid=7, mem=7 * GIB, util=100)])
    nvml.put("2.gpu", 60)  # such as a teacher model
    nvml.put_processes(2, [nvml.Process(mem=3 * GIB, util=60)])
    assert train()[1] == []


def test_a_context_and_a_pool_on_gpus_that_do_nothing_for_us(nvml):
    nvml.put("count", 3)
    nvml.put("pid", 4242)  # as in a container
    nvml.put("1.gpu", 100)
    nvml.put_processes(1, [nvml.Process(mem=GIB // 2, util=0), nvml.Process(pid=7, util=100)])
    nvml.put_processes(2, [nvml.Process(mem=5 * GIB)])
    report, found = train()
    assert sorted(code for code, level in found if level == "warning") == [
        "gpus-unused",
        "stray-context",
    ]
    assert "512.0 MiB on card 1" in find(report, "stray-context").message
    assert "5.0 GiB on card 2" in find(report, "gpus-unused").message


def test_free_gpus_that_the_run_was_given_are_info(nvml, monkeypatch):
    nvml.put("count", 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    report, found = train()
    assert found == [("gpus-unused", "info")]
    assert "names card 2 " in find(report, "gpus-unused").message


@pytest.mark.parametrize(("port", "expected"), [("1234", []), ("999", [("gpu-shared", "warning")])])
def test_another_rank_on_our_gpu_is_no_stranger(nvml, monkeypatch, port, expected):
    """Its parent has gone, so only its variables relate it to this process."""
    for name, value in {
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1234",
    }.items():
        monkeypatch.setenv(name, value)
    source = "import os, sys\nif not os.fork(): print(os.getpid(), flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", source],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "MASTER_PORT": port},
    ) as starter:
        pid = int(starter.stdout.readline())
        starter.wait()
        nvml.put_processes(0, [nvml.Process(), nvml.Process(pid=pid, util=50)])
        assert train()[1] == expected
