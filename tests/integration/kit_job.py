"""Runs scenes as the ranks of a real job on loopback.

A scene is a function that fills in a namespace, `seen`. One job plays many scenes, to share its
start-up, and each rank leaves what it saw of each in a file.
"""

import importlib
import logging
import os
import pickle
import socket
import sys
import threading
import types
from pathlib import Path

from tests.integration.forks import run_together

RANK = int(os.environ.get("RANK", 0))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """`job[scene]` is a list with what each rank saw, or None for one that saw nothing.

    That fails if the scene raised on any rank. One that is meant to is read with `with_errors`.
    """

    def __init__(self, folder, module, scenes, ranks=2):
        self.folder = folder
        self.ranks = ranks
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
        arguments = ["-m", __name__, module, *scenes]
        launches = [(arguments, shared | {"RANK": r, "LOCAL_RANK": r}) for r in range(ranks)]
        done = run_together(folder, launches)
        self.codes = [process.returncode for process in done]
        self.outputs = [process.stdout + process.stderr for process in done]

    def __getitem__(self, scene):
        ranks = self.with_errors(scene)
        assert not any(seen and seen.error for seen in ranks), "\n".join(self.outputs)
        return ranks

    def with_errors(self, scene):
        files = [self.folder / f"{scene}.{rank}.pickle" for rank in range(self.ranks)]
        assert any(file.exists() for file in files), "\n".join(self.outputs)
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def lines(seen, part):
    """The lines of a rank's log that contain `part`."""
    return [line for line in seen.log if part in line]


def _play(module, scenes):
    stage = importlib.import_module(module)
    for name in scenes:
        seen = types.SimpleNamespace(log=[], monitor=None, error=None, folder=Path(name).resolve())
        handler = logging.Handler()
        handler.emit = lambda record, log=seen.log: log.append(record.getMessage())
        logging.getLogger("utilcallbacks").addHandler(handler)
        try:
            getattr(stage, name)(seen)
        except Exception as error:
            logging.getLogger(__name__).exception("%s ended with an error", name)
            seen.error = type(error).__name__
        logging.getLogger("utilcallbacks").removeHandler(handler)
        seen.report = seen.monitor and seen.monitor.report
        seen.monitor = None
        seen.threads = [t.name for t in threading.enumerate() if t.name.startswith("utilcallbacks")]
        Path(f"{name}.{RANK}.pickle").write_bytes(pickle.dumps(seen))
        print(f"== {name}", *seen.log, sep="\n", flush=True)


if __name__ == "__main__":
    _play(sys.argv[1], sys.argv[2:])
