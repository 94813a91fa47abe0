"""Runs scenes as the ranks of a real job on loopback. Starting the processes takes longer than
the fits, so one job plays many scenes, and each rank leaves what it saw of each in a file.
"""

import contextlib
import importlib
import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

from tests.integration.kit import ROOT

RANK = int(os.environ.get("RANK", 0))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**variables):
    own = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return {**os.environ, **own, **{name: str(value) for name, value in variables.items()}}


class Job:
    """`job[scene]` is a list with what each rank saw, or None for one that saw nothing."""

    def __init__(self, folder, module, scenes, ranks=2, timeout=200):
        self.folder, self.ranks = folder, ranks
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
        command = [sys.executable, "-m", __name__, module, *scenes]
        launches = [(command, environment(RANK=r, LOCAL_RANK=r, **shared)) for r in range(ranks)]
        self.codes, self.outputs = run_together(folder, launches, timeout)

    def __getitem__(self, scene):
        files = [self.folder / f"{scene}.{rank}.pickle" for rank in range(self.ranks)]
        assert any(file.exists() for file in files), "\n".join(self.outputs)
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def run_together(folder, launches, timeout):
    """Each process's exit code and output. None outlives the call."""
    logs = [folder / f"output.{number}.txt" for number in range(len(launches))]
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        processes = []
        for (command, variables), log in zip(launches, logs, strict=True):
            output = stack.enter_context(log.open("w"))
            process = subprocess.Popen(
                command, cwd=folder, env=variables, stdout=output, stderr=subprocess.STDOUT
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
    return [process.returncode for process in processes], [log.read_text() for log in logs]


def lines(seen, part):
    return [line for line in seen.log if part in line]


def _play(module, scenes):
    stage = importlib.import_module(module)
    for name in scenes:
        seen = types.SimpleNamespace(log=[], monitor=None, error=None, folder=Path(name).resolve())
        handler = logging.Handler()
        handler.emit = lambda record, log=seen.log: log.append(record.getMessage())
        logging.getLogger("utilcallbacks").addHandler(handler)
        started = time.perf_counter()
        try:
            getattr(stage, name)(seen)
        except Exception as error:
            logging.getLogger(__name__).exception("%s ended with an error", name)
            seen.error = type(error).__name__
        seen.seconds = time.perf_counter() - started
        logging.getLogger("utilcallbacks").removeHandler(handler)
        seen.report, seen.monitor = seen.monitor and seen.monitor.report, None
        seen.threads = [t.name for t in threading.enumerate() if t.name.startswith("utilcallbacks")]
        Path(f"{name}.{RANK}.pickle").write_bytes(pickle.dumps(seen))
        print(f"== {name}, {seen.seconds:.1f} s", *seen.log, sep="\n", flush=True)


if __name__ == "__main__":
    _play(sys.argv[1], sys.argv[2:])
