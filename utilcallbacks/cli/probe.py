"""Probes the driver or one engine for `doctor`.

Each probe runs in a process of its own, because it may crash, hang or flood its output.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from ..hardware import vendors
from ..hardware.machine import survey
from ..records.encoding import encodable
from ..records.environment import Build, Machine
from ..records.masking import mask_text

DRIVER = "driver"
# The probe finds modules where this process does, and not in the working directory.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__name__} import probe_main; probe_main(*sys.argv[2:])"
)
# Without these TensorFlow takes nearly all of the GPU's memory at once, and JAX three quarters.
_ON_DEMAND = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_PRODUCT_SUM = 8  # of the elements of the product that `trial.multiply` computes
_MAX_QUOTED_CHARACTERS = 300


class ProbeResult(msgspec.Struct):
    """How far a probe got. It is saved before each stage, so that a crash loses nothing."""

    stage: Literal["start", "import", "devices", "op", "done"] = "start"
    machine: Machine | None = None
    build: Build | None = None
    device: str | None = None  # where the op ran
    on_gpu: bool = False
    failure: str | None = None  # what happened in `stage`, as a predicate: "crashed with SIGSEGV"


def run_probe(subject: str, timeout: float) -> ProbeResult:
    """Probe `DRIVER` or an engine in a new process, which is killed after `timeout` seconds."""
    with tempfile.TemporaryDirectory(prefix="utilcallbacks-", ignore_cleanup_errors=True) as folder:
        result_file = Path(folder, "result.json")
        output = Path(folder, "output.txt")
        path = json.dumps([os.fspath(entry) for entry in sys.path])
        with output.open("wb") as log:  # not a pipe, which a leftover grandchild could hold open
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, path, subject, result_file],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | _ON_DEMAND,
            )
        code = _wait_or_kill(process, timeout)
        saved = result_file.read_bytes() if result_file.exists() else b"{}"
        result = msgspec.json.decode(saved, type=ProbeResult)
        if result.stage != "done" and result.failure is None:
            result.failure = _describe_exit(code, timeout)
            if last := _last_line(output):
                result.failure += f', after printing "{last}"'
    return result


def probe_main(subject: str, result_file: str) -> None:
    """Do the probing, in the probe's own process, and exit."""
    result = ProbeResult()

    def save() -> None:
        Path(f"{result_file}.new").write_bytes(msgspec.json.encode(encodable(result)))
        os.replace(f"{result_file}.new", result_file)

    try:
        if subject == DRIVER:
            result.machine = survey(vendors.open_backend())
        else:
            result.stage = "import"
            save()
            build = importlib.import_module(f"..engines.{subject}.build", __package__)
            trial = importlib.import_module(f"..engines.{subject}.trial", __package__)
            result.stage = "devices"
            save()
            result.build = build.read()
            result.stage = "op"
            save()
            result.device, on_gpu, total = trial.multiply(result.build)
            if total != _PRODUCT_SUM:
                raise ArithmeticError(f"{result.device} gave {total} in place of {_PRODUCT_SUM}")
            result.on_gpu = on_gpu
        result.stage = "done"
    except Exception as error:  # whatever the framework raises is the answer
        message = " ".join(mask_text(str(error)).split())
        result.failure = (
            f"raised {type(error).__name__}: {message[:_MAX_QUOTED_CHARACTERS]}".rstrip(": .")
        )
    save()
    os._exit(0)  # frameworks also hang or crash while they shut down


def _wait_or_kill(process: "subprocess.Popen[bytes]", timeout: float) -> int | None:
    """Return the exit code of a process, or kill it and its children and return None."""
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                process.wait(2)


def _describe_exit(code: int | None, timeout: float) -> str:
    """Say how a probe ended that left no answer."""
    if code is None:
        return f"did not finish in {timeout:g} s"
    if code >= 0:
        return f"ended the process with exit code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"crashed with {names.get(-code, f'signal {-code}')}"


def _last_line(output: Path) -> str:
    with output.open("rb") as log:
        log.seek(max(output.stat().st_size - 4096, 0))
        lines = log.read(4096).decode(errors="replace").strip().splitlines()
    return mask_text(lines[-1].strip())[:_MAX_QUOTED_CHARACTERS] if lines else ""
