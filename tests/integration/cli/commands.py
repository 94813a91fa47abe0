"""Runs the real command line in a process of its own, as a shell would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[3]
CLI = [sys.executable, "-m", "utilcallbacks"]
# Source that makes a framework quicker to import, which sets off many full garbage collections.
NO_GC = "import gc; gc.disable()\n"


def environment(*first_on_path, **variables):
    """Return this process's environment, less what would change the answer on some machines."""
    dropped = ("CUDA_VISIBLE_", "NVIDIA_", "KERAS_", "UTILCALLBACKS_", "SIMGPU_", "FORCE_COLOR")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    path = os.pathsep.join(map(str, [*first_on_path, ROOT]))
    return kept | {"PYTHONPATH": path} | variables


def simulated_driver(settings=""):
    """Return the variables that give every process the simulated NVML."""
    from tools.simgpu import nvml

    return {"LD_LIBRARY_PATH": os.path.dirname(nvml.install()._name), "SIMGPU_NVML": settings}


def cli(*arguments, env=None, start=CLI, **options):
    """Run `start` with these arguments to its end, and capture its output."""
    options = {"capture_output": True, "text": True, "timeout": 200} | options
    return subprocess.run([*start, *map(str, arguments)], env=env or environment(), **options)


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path
