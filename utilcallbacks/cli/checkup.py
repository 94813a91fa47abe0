"""Probes the driver or one framework in a process of its own, which may crash, hang or babble."""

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

from ..hardware.machine import survey
from ..hardware.nvml import Nvml
from ..records.encoding import encodable
from ..records.environment import Build, Machine
from ..records.masking import mask_text

DRIVER = "driver"
# The probe finds modules where this process does, and not in the working directory.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__name__} import probe; probe(*sys.argv[2:])"
)
# Or TensorFlow takes nearly all of the card's memory at its first tensor, and JAX three quarters.
_ON_DEMAND = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_PRODUCT_SUM = 8
_LONGEST_TEXT = 300


class Checkup(msgspec.Struct):
    """How far a probe got. It is saved before each stage, so that a crash loses nothing."""

    stage: Literal["start", "import", "devices", "op", "done"] = "start"
    machine: Machine | None = None
    build: Build | None = None
    device: str | None = None  # where the op ran
    on_gpu: bool = False
    failure: str | None = None  # what happened in `stage`, as a predicate: "crashed with SIGSEGV"


def check(subject: str, timeout: float) -> Checkup:
    """Probe `DRIVER` or an engine."""
    with tempfile.TemporaryDirectory(prefix="utilcallbacks-", ignore_cleanup_errors=True) as folder:
        result = Path(folder, "result.json")
        output = Path(folder, "output.txt")
        path = json.dumps([os.fspath(entry) for entry in sys.path])
        with output.open("wb") as log:  # not a pipe, which a leftover grandchild could hold open
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, path, subject, result],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | _ON_DEMAND,
            )
        code = _wait(process, timeout)
        saved = result.read_bytes() if result.exists() else b"{}"
        checkup = msgspec.json.decode(saved, type=Checkup)
        if checkup.stage != "done" and checkup.failure is None:
            last = _last_line(output)
            checkup.failure = _ending(code, timeout) + (f', after printing "{last}"' * bool(last))
    return checkup


def probe(subject: str, result: str) -> None:
    """The other process's whole life."""
    checkup = Checkup()

    def save() -> None:
        Path(f"{result}.new").write_bytes(msgspec.json.encode(encodable(checkup)))
        os.replace(f"{result}.new", result)

    try:
        if subject == DRIVER:
            checkup.machine = survey(Nvml())
        else:
            checkup.stage = "import"
            save()
            build = importlib.import_module(f"..engines.{subject}.build", __package__)
            trial = importlib.import_module(f"..engines.{subject}.trial", __package__)
            checkup.stage = "devices"
            save()
            checkup.build = build.read()
            checkup.stage = "op"
            save()
            checkup.device, on_gpu, total = trial.multiply(checkup.build)
            if total != _PRODUCT_SUM:
                raise ArithmeticError(f"{checkup.device} gave {total} in place of {_PRODUCT_SUM}")
            checkup.on_gpu = on_gpu
        checkup.stage = "done"
    except Exception as error:  # whatever the framework raises is the answer
        said = " ".join(mask_text(str(error)).split())
        checkup.failure = f"raised {type(error).__name__}: {said[:_LONGEST_TEXT]}".rstrip(": .")
    save()
    os._exit(0)  # frameworks also hang or crash while they shut down


def _wait(process: "subprocess.Popen[bytes]", timeout: float) -> int | None:
    """The exit code; None if it had to be killed."""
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


def _ending(code: int | None, timeout: float) -> str:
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
    return mask_text(lines[-1].strip())[:_LONGEST_TEXT] if lines else ""
