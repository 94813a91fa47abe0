"""Tells a signal to our whole process group, such as Ctrl-C, from one to this process alone.

The command has had the first kind already, and a second Ctrl-C would cut its clean-up short.
Nothing in a signal says how it was addressed, so an idle helper process is kept in the group, and
is asked whether it has had the signal too.
"""

import socket
import subprocess
import sys

# Reads a signal's number, and answers with that number if it is pending, or else with 0.
# A scheduler signals a job's processes one after another, so it waits before it says no.
_HELPER_PROGRAM = """
import os, signal, time
while asked := os.read(0, 1):
    number = asked[0]
    if number not in signal.sigpending():
        time.sleep(0.05)
    got = number in signal.sigpending() and signal.sigwait([number])
    os.write(0, bytes([got]))
"""
_ANSWER_TIMEOUT_S = 2.0


class GroupSignalListener:
    """The helper process, which receives the signals that are sent to our process group.

    Create it while signals are blocked. The helper inherits that, so they stay pending there.
    """

    def __init__(self) -> None:
        self._start()

    def received(self, number: int) -> bool:
        """Whether the helper has had this signal too. Asking consumes it."""
        self._our_end.send(bytes([number]))
        try:
            return self._our_end.recv(1) != b"\0"
        except TimeoutError:  # someone has stopped or killed it
            self.close()
            self._start()
            return False

    def close(self) -> None:
        """End the helper."""
        self._process.kill()
        self._process.wait()
        self._our_end.close()
        self._helper_end.close()

    def _start(self) -> None:
        # The helper's end stays open here, so that asking a dead one raises no SIGPIPE to pass on.
        self._our_end, self._helper_end = socket.socketpair()
        self._our_end.settimeout(_ANSWER_TIMEOUT_S)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _HELPER_PROGRAM],
            stdin=self._helper_end.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
