"""Tells a signal to our whole process group, such as Ctrl-C, from one to this process alone.

The command has had the first kind already, and a second Ctrl-C would cut its clean-up short.
Nothing in a signal says how it was addressed, so an idle process stands in the group, and is asked
whether it has had the signal too.
"""

import socket
import subprocess
import sys

# A scheduler signals a job's processes one after another, so it waits a moment before it says no.
_PROGRAM = """
import os, signal, time
while asked := os.read(0, 1):
    number = asked[0]
    if number not in signal.sigpending():
        time.sleep(0.05)
    got = number in signal.sigpending() and signal.sigwait([number])
    os.write(0, bytes([got]))
"""
_ANSWER_S = 2.0


class Witness:
    """Make it while signals are blocked: its process inherits that, so they stay pending there."""

    def __init__(self) -> None:
        self._start()

    def also_got(self, number: int) -> bool:
        self._ours.send(bytes([number]))
        try:
            return self._ours.recv(1) != b"\0"
        except TimeoutError:  # someone has stopped or killed it
            self.dismiss()
            self._start()
            return False

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()
        self._ours.close()
        self._theirs.close()

    def _start(self) -> None:
        # Their end stays open here, so that asking a dead process raises no SIGPIPE to pass on.
        self._ours, self._theirs = socket.socketpair()
        self._ours.settimeout(_ANSWER_S)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM],
            stdin=self._theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
