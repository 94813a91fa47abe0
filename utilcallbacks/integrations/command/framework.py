"""The capabilities of a program that `utilcallbacks run` watches from another process."""

from ...capabilities import Framework

FRAMEWORK = Framework(name="command", watched_from_outside=True)
