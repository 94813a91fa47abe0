"""What the commands print with, and the error that they stop with."""

import os

from rich.console import Console


class CommandError(Exception):
    """A command cannot do what was asked. The message names the cause, in one line."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which commands use for "the check failed"


def console(stderr: bool = False) -> Console:
    """Prints text as it is: `[cpu-op]` is not markup, and a long path stays in one piece."""
    return _Console(
        stderr=stderr,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        no_color=bool(os.environ.get("NO_COLOR")),
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=True,
    )
