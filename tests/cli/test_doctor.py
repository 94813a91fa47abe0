"""`doctor`, on real frameworks and on packages that fail as real ones do."""

import json
import signal
import subprocess
import time

import psutil
import pytest

from tests.cli.commands import CLI, cli, environment, simulated_driver, write
from utilcallbacks.cli.checkup import Checkup
from utilcallbacks.cli.doctor import judge
from utilcallbacks.records.environment import Build, Gpu, Machine

WITH_CARD = Machine("Linux", cards=(Gpu("NVIDIA A100", (8, 0)),), driver_cuda=(11, 4))
NO_CARD = Machine("Linux", nvml_error=12, nvidia_on_bus=0)


def with_torch(tmp_path, source, driver="count=1"):
    write(tmp_path / "torch" / "__init__.py", source)
    return environment(tmp_path, **simulated_driver(driver))


def test_every_installed_framework_is_probed():
    """The mask hides a physical card from builds that could use one."""
    done = cli("doctor", "--json", env=environment(CUDA_VISIBLE_DEVICES="", **simulated_driver()))
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["ok"], done.stderr) == (1, False, "")
    assert [card["visible"] for card in answer["machine"]["cards"]] == [False]
    assert [found["name"] for found in answer["frameworks"]] == ["torch", "tensorflow", "jax"]
    for found in answer["frameworks"]:
        assert found["status"] == "unreachable" and "cpu" in found["device"].lower()
        assert found["cause"] in ("cpu-only-build", "hidden-by-env") and found["advice"]


@pytest.mark.parametrize(
    ("engine", "install", "device"),
    [
        ("torch", "torch_device.install()", "sim:0"),
        pytest.param("tensorflow", "tf_device.install()", "GPU:0", marks=pytest.mark.slow),
    ],
)
def test_a_working_gpu_runs_the_op(engine, install, device, tmp_path):
    source = f"""
        import sys
        if "{engine}" in sys.argv:  # the probe
            from tools.simgpu import {install.partition(".")[0]}
            {install}
    """
    write(tmp_path / "sitecustomize.py", source)
    done = cli("doctor", engine, env=environment(tmp_path, **simulated_driver()))
    assert done.returncode == 0, done.stdout
    assert "GPU 0: Simulated GPU" in done.stdout
    assert f"can train on the GPU\n    A tiny op ran on {device}." in done.stdout


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("raise OSError('libcudnn.so.9: no such file')", "raised OSError: libcudnn.so.9: no such"),
        ("import os; os.write(2, b'\\xff no AVX\\n'); os.kill(os.getpid(), 4)", "SIGILL, after"),
        ("print('{\"ok\": true}\\n' * 99999, 'bye'); raise SystemExit(0)", 'printing "bye"'),
    ],
)
def test_a_framework_that_fails_at_import(source, told, tmp_path):
    done = cli("doctor", "torch", "--json", env=with_torch(tmp_path, source))
    (found,) = json.loads(done.stdout)["frameworks"]
    assert (done.returncode, found["status"], done.stderr) == (1, "broken", "")
    assert found["message"].startswith("Importing it ") and told in found["message"]


HANGS = """
    import os, pathlib, time
    pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
    time.sleep(600)
"""


def test_a_framework_that_hangs_is_killed(tmp_path):
    done = cli("doctor", "torch", "--timeout", 3, env=with_torch(tmp_path, HANGS))
    assert done.returncode == 1 and "Importing it did not finish in 3 s" in done.stdout
    assert not psutil.pid_exists(int((tmp_path / "torch" / "pid").read_text()))


def test_ctrl_c_leaves_no_probe_and_no_traceback(tmp_path):
    process = subprocess.Popen(
        [*CLI, "doctor", "torch", "--json"],
        env=with_torch(tmp_path, HANGS),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    pid = tmp_path / "torch" / "pid"
    while not (pid.exists() and pid.read_text()) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)
    assert not psutil.pid_exists(int(pid.read_text()))


def test_a_driver_that_hangs(tmp_path):
    env = with_torch(tmp_path, "raise ImportError", "delay.nvmlInitWithFlags=60000000")
    done = cli("doctor", "torch", "--timeout", 1, env=env)
    assert done.returncode == 1 and "Driver: asking it did not finish in 1 s" in done.stdout


def test_the_probe_takes_no_memory_pool(tmp_path):
    names = ("TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE")
    env = with_torch(tmp_path, f"import os; raise OSError([os.environ[n] for n in {names}])")
    assert "['true', 'false']" in cli("doctor", "torch", env=env).stdout


def test_a_machine_without_a_gpu_is_no_failure():
    answer = judge("torch", NO_CARD, Checkup("done", build=Build("torch", "2.6"), device="cpu"))
    assert (answer.status, answer.message) == ("no-gpu", "No GPU was found on this machine.")


def test_the_cause_is_that_of_gpu_not_used():
    build = Build("torch", "2.6", target="cuda", cuda=(12, 4))
    answer = judge("torch", WITH_CARD, Checkup("done", build=build, device="cpu"))
    assert (answer.status, answer.cause) == ("unreachable", "driver-too-old")
    assert "11.4" in answer.message and "12.4" in answer.message


@pytest.mark.parametrize(
    ("kernels", "failure", "cause", "told"),
    [
        (("sm_90",), "raised RuntimeError: no kernel image", "unsupported-card", "older build"),
        (("sm_80",), "raised RuntimeError: CUDA error: out of memory", None, "card is full"),
    ],
)
def test_a_listed_gpu_on_which_the_op_fails(kernels, failure, cause, told):
    build = Build("torch", "2.6", 1, target="cuda", kernels=kernels)
    answer = judge("torch", WITH_CARD, Checkup("op", build=build, failure=failure))
    assert answer.status != "ok" and answer.cause == cause and told in answer.advice
