"""Runs a command so that whoever started us cannot tell that we stand in between."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from ..records.masking import mask_text
from .terminal import CommandError

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK")
_POLL_S = 0.05
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as a shell has them
_PR_SET_PDEATHSIG = 1


class _Witness:
    """Tells a signal to our whole process group, such as Ctrl-C, from one to this process alone.

    The command has had the first kind already, and a second Ctrl-C would cut its clean-up short.
    Nothing in a signal says how it was addressed, so an idle `cat` stands in the group, and dies.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", "ulimit -c 0; exec cat"],
                stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
            )  # fmt: skip

    def also_got(self, number: int) -> bool:
        if self._process is None:  # no shell: Ctrl-C is the one signal that is usually for all
            return number == signal.SIGINT
        try:
            return self._process.wait(_POLL_S) < 0
        except subprocess.TimeoutExpired:
            return False

    def dismiss(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Wait for the command. The result is its exit code, or minus the signal that ended it.

    Call `leave` next. Until then signals are held back, so that a last report can be written.
    """
    pending: deque[int] = deque()
    for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup: the command inherits it
            signal.signal(number, lambda received, _: pending.append(received))
    process = _start(command, environment)
    if sys.platform == "win32":  # the console sends Ctrl-C to each process, and there is no other
        return process.wait()
    witness = _Witness()
    try:
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)
            if pending and process.poll() is None:
                to_group = witness.also_got(pending[0])
                witness, dismissed = _Witness(), witness
                dismissed.dismiss()
                delivered = to_group and _shares_our_group(process.pid)
                for received in [pending.popleft() for _ in range(len(pending))]:
                    if not delivered:
                        process.send_signal(received)
    finally:
        witness.dismiss()
    return process.returncode


def leave(code: int) -> int:
    """Die of the signal that the command died of: a shell's loop stops for that, not for 130."""
    if code < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
        return 128 - code  # the first process of a container cannot signal itself
    return code


def _start(command: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    try:
        # Descriptors that we were given, as by `<(...)` or by make, are meant for the command.
        return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_tie_to_us())
    except FileNotFoundError:
        known = os.path.isfile(command[0])
        advice = ". For a Python script, put python before it" * known
        raise CommandError(
            f"{mask_text(command[0])}: command not found{advice}.", _NOT_FOUND
        ) from None
    except OSError as error:
        raise CommandError(f"{mask_text(command[0])}: {error.strerror}.", _NOT_EXECUTABLE) from None


def _tie_to_us() -> Callable[[], object] | None:
    """SIGKILL cannot be passed on, so Linux is asked to send it when this process is gone."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _shares_our_group(pid: int) -> bool:
    try:
        return os.getpgid(pid) == os.getpgrp()
    except OSError:
        return True
