"""`doctor`, on real frameworks and on packages that fail as real ones do."""

import json
import signal
import subprocess
import textwrap

import psutil
import pytest

from tests.integration.cli.commands import CLI, NO_GC, environment, simulated_driver, write
from tests.integration.kit import wait_until
from utilcallbacks.cli import probe
from utilcallbacks.cli.main import main

HANGS = """
    import os, pathlib, time
    pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
    time.sleep(600)
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capfd):
    """Run the command here, and return its exit code and output. Probes import from `tmp_path`."""

    def run(*arguments, driver="count=1", **variables):
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(
            "os.environ", environment(tmp_path, **simulated_driver(driver), **variables)
        )
        code = main(["doctor", *arguments])
        out, err = capfd.readouterr()
        assert err == ""
        return code, out

    return run


def fake_torch(tmp_path, source):
    write(tmp_path / "torch" / "__init__.py", source)


def pid_of_hung_import(tmp_path):
    """Wait until `HANGS` has been imported, and return the PID of its process."""
    file = tmp_path / "torch" / "pid"
    wait_until(lambda: file.exists() and file.read_text())
    return int(file.read_text())


def test_every_installed_framework_is_probed(doctor, tmp_path):
    """The mask hides a physical GPU from builds that could use one."""
    write(tmp_path / "sitecustomize.py", NO_GC)
    code, out = doctor("--json", CUDA_VISIBLE_DEVICES="")
    answer = json.loads(out)
    assert (code, answer["ok"]) == (1, False)
    assert [gpu["visible"] for gpu in answer["machine"]["cards"]] == [False]
    assert [found["name"] for found in answer["frameworks"]] == ["torch", "tensorflow", "jax"]
    for found in answer["frameworks"]:
        assert found["status"] == "unreachable"
        assert "cpu" in found["device"].lower()
        assert found["cause"] in ("cpu-only-build", "hidden-by-env")
        assert found["advice"]


@pytest.mark.parametrize(
    ("engine", "simulator", "device"),
    [
        ("torch", "torch_device", "sim:0"),
        pytest.param("tensorflow", "tf_device", "GPU:0", marks=pytest.mark.slow),
    ],
)
def test_a_working_gpu_runs_the_op(doctor, engine, simulator, device, tmp_path):
    source = f"""
        import sys
        if "{engine}" in sys.argv:  # the probe
            from tools.simgpu import {simulator}
            {simulator}.install()
    """
    write(tmp_path / "sitecustomize.py", NO_GC + textwrap.dedent(source))
    code, out = doctor(engine)
    assert code == 0, out
    assert "GPU 0: Simulated GPU" in out
    assert f"can train on the GPU\n    A tiny op ran on {device}." in out


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise OSError('libcudnn.so.9: no such file')", "raised OSError: libcudnn.so.9: no such"),
        ("import os; os.write(2, b'\\xff no AVX\\n'); os.kill(os.getpid(), 4)", "SIGILL, after"),
        ("print('{\"ok\": true}\\n' * 99999, 'bye'); raise SystemExit(0)", 'printing "bye"'),
    ],
)
def test_a_framework_that_fails_at_import(doctor, source, expected, tmp_path):
    fake_torch(tmp_path, source)
    code, out = doctor("torch", "--json")
    (found,) = json.loads(out)["frameworks"]
    assert (code, found["status"]) == (1, "broken")
    assert found["message"].startswith("Importing it ")
    assert expected in found["message"]


def test_the_probe_takes_no_memory_pool(doctor, tmp_path):
    names = ("TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE")
    fake_torch(tmp_path, f"import os; raise OSError([os.environ[name] for name in {names}])")
    _, out = doctor("torch")
    assert "['true', 'false']" in out


def test_a_driver_and_a_framework_that_hang_are_killed(doctor, tmp_path, monkeypatch):
    wait_or_kill = probe._wait_or_kill

    def count_from_the_hang(process, timeout):
        if "torch" in process.args:
            pid_of_hung_import(tmp_path)
        return wait_or_kill(process, timeout)

    monkeypatch.setattr(probe, "_wait_or_kill", count_from_the_hang)
    fake_torch(tmp_path, HANGS)
    code, out = doctor("torch", "--timeout", "0.3", driver="delay.nvmlInitWithFlags=600000000")
    assert code == 1
    assert "Driver: asking it did not finish in 0.3 s" in out
    assert "Importing it did not finish in 0.3 s" in out
    assert not psutil.pid_exists(pid_of_hung_import(tmp_path))


def test_ctrl_c_leaves_no_probe_and_no_traceback(tmp_path):
    fake_torch(tmp_path, HANGS)
    process = subprocess.Popen(
        [*CLI, "doctor", "torch", "--json"],
        env=environment(tmp_path, **simulated_driver()),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    pid = pid_of_hung_import(tmp_path)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)
    assert not psutil.pid_exists(pid)
