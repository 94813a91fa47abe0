"""Time that is spent in an installed package's code rather than in the user's."""

import time


def library_call(path, name):
    """A function of seconds, which to a stack sample is `name` in `site-packages/<path>`."""

    def spend(seconds):
        time.sleep(seconds)

    spend.__code__ = spend.__code__.replace(co_filename=f"/lib/site-packages/{path}", co_name=name)
    return spend


# The host's work to launch ops, which takes no virtual time unless a test says so.
dispatch = library_call("torch/_ops.py", "__call__")
