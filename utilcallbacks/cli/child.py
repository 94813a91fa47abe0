"""Runs a command so that whoever started us cannot tell that we stand in between."""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..records.masking import mask_text
from .terminal import CommandError

_NOT_FOUND = 127
_NOT_EXECUTABLE = 126  # as a shell has them
_PR_SET_PDEATHSIG = 1


class PosixChild:
    """Enter it before a thread is started or a file opened: it notes what we have inherited.

    Within it signals are blocked, so that they can be passed on and a last report written.
    """

    def __enter__(self) -> "PosixChild":
        from .relay import SIGNALS

        self._descriptors = list(_inherited_descriptors())
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        # If SIGCHLD were ignored, the command's exit code would be lost.
        self._on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
        return self

    def __exit__(self, *error: object) -> None:
        while late := signal.sigpending() - self._mask:  # they were meant for the command
            signal.sigwait(late)
        self._restore_signals()

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Wait for the command. The result is its exit code, or minus the signal that ended it."""
        from .relay import relay_until_exit

        with _as_command_error(command[0]):
            process = self._start(command, environment)
        _let_go_of_pipes(self._descriptors)
        process.returncode = relay_until_exit(process.pid)
        return process.returncode

    def leave(self, code: int) -> int:
        """Die of the signal that the command died of: a shell's loop stops for that, not 130."""
        import resource

        from .relay import take_default_action

        if code >= 0:
            return code
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
        take_default_action(-code)
        return 128 - code  # the first process of a container cannot signal itself

    def _start(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> "subprocess.Popen[bytes]":
        tie_to_us = _tie_to_us()

        def prepare() -> None:
            tie_to_us()
            self._restore_signals()

        # Descriptors that we were given, as by `<(...)` or by make, are meant for the command.
        how: dict[str, Any] = {
            "env": environment,
            "pass_fds": self._descriptors,
            "preexec_fn": prepare,
        }
        program = shutil.which(command[0]) or command[0]
        try:
            return subprocess.Popen(command, executable=program, **how)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        return subprocess.Popen(["/bin/sh", program, *command[1:]], **how)  # it has no `#!`

    def _restore_signals(self) -> None:
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


class WindowsChild:
    """The console sends Ctrl-C and Ctrl-Break to each process, and there is no other signal."""

    def __enter__(self) -> "WindowsChild":
        for name in ("SIGINT", "SIGBREAK"):
            signal.signal(getattr(signal, name), lambda *_: None)
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        with _as_command_error(command[0]):
            process = subprocess.Popen(command, env=environment, close_fds=False)
        return process.wait()

    def leave(self, code: int) -> int:
        return code


@contextlib.contextmanager
def _as_command_error(program: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = mask_text(program)
        if program and not isinstance(error, FileNotFoundError):
            raise CommandError(f"{name}: {error.strerror}.", _NOT_EXECUTABLE) from None
        advice = ". For a Python script, put python before it" * os.path.isfile(program)
        raise CommandError(f"{name}: command not found{advice}.", _NOT_FOUND) from None


def _inherited_descriptors() -> Iterator[int]:
    """Python makes none of its own inheritable."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # that of the listing itself
            if os.get_inheritable(descriptor):
                yield descriptor


def _let_go_of_pipes(descriptors: Sequence[int]) -> None:
    """The other end must see it when the command closes one. Our report needs stderr."""
    with open(os.devnull, "r+b") as null:
        for descriptor in descriptors:
            mode = os.fstat(descriptor).st_mode
            if descriptor != 2 and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
                os.dup2(null.fileno(), descriptor)


def _tie_to_us() -> Callable[[], object]:
    """SIGKILL cannot be passed on, so Linux is asked to send it when this process is gone."""
    if sys.platform != "linux":
        return lambda: None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
