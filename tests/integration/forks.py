"""Runs Python programs in processes forked from a server that has imported Lightning.

That import takes longer than most fits. The server has loaded no simulator and no monitor, so a
program starts as it would in a new interpreter. It does not end as one does: a test of the exit
itself needs `kit.run_script`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
import time

from tests.integration.kit import ROOT

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["lightning.pytorch"])


def run_together(folder, launches, timeout=200):
    """Run programs side by side in `folder`, and return a `CompletedProcess` for each.

    A launch is the arguments that follow `python`, and the environment variables to add. No
    process outlives the call.
    """
    shared = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    deadline = time.monotonic() + timeout
    started = []
    try:
        for number, (arguments, variables) in enumerate(launches):
            logs = [folder / f"{stream}.{number}.txt" for stream in ("stdout", "stderr")]
            environment = shared | {name: str(value) for name, value in variables.items()}
            process = CONTEXT.Process(target=_run, args=(arguments, environment, folder, logs))
            process.start()
            started.append((arguments, process, logs))
        for _, process, _ in started:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for _, process, _ in started:
            process.kill()
            process.join()
    return [
        subprocess.CompletedProcess(arguments, process.exitcode, *(log.read_text() for log in logs))
        for arguments, process, logs in started
    ]


def run_forked(folder, source, **variables):
    """Run `source` as a script, as `kit.run_script` does."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    (done,) = run_together(folder, [([script], variables)])
    return done


def _run(arguments, environment, folder, logs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # the server may have read TMPDIR already
    for descriptor, log in enumerate(logs, start=1):
        with log.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = [str(argument) for argument in arguments]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
