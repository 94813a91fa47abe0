"""Passes signals on to the command, and stops and continues with it under job control."""

import contextlib
import os
import signal

from .group_signals import GroupSignalListener

SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}  # all that can be caught
_STOP_SIGNALS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


def relay_until_exit(pid: int) -> int:
    """Relay signals to `pid` until it ends. Return its exit code, or minus the fatal signal.

    Call it with `SIGNALS` blocked. When the command stops, this process stops only if it was asked
    to as well: whoever stops the command by its own PID will continue only that.
    """
    listener = GroupSignalListener()
    stopped_by: int | None = None
    asked_to_stop = False
    try:
        while True:
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if changed and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                return os.waitstatus_to_exitcode(status)
            if changed:
                stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
            if stopped_by and asked_to_stop and signal.SIGCONT not in signal.sigpending():
                asked_to_stop = False
                take_default_action(stopped_by)
            number = signal.sigwait(SIGNALS)
            if number == signal.SIGCHLD:
                continue
            if number in (*_STOP_SIGNALS, signal.SIGCONT):
                asked_to_stop = number in _STOP_SIGNALS
            if not (listener.received(number) and _shares_our_group(pid)):
                _send(pid, number)
    finally:
        listener.close()


def take_default_action(number: int) -> None:
    """Stop or die of a signal, though it is blocked or handled here."""
    if number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _shares_our_group(pid: int) -> bool:
    with contextlib.suppress(OSError):  # on macOS, once it has ended
        return os.getpgid(pid) == os.getpgrp()
    return True


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(PermissionError):  # it has become another user, as `sudo` does
        os.kill(pid, number)
