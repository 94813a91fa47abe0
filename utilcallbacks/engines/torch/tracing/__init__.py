"""The ops of single torch steps, observed without taking part in running them.

A `look` at one step has two sources. torch's `profiler` gives the `ops` and their tensors, and
Python's `hooks` give a `timeline` of the lines that ran. After the step, `recorder` joins the two
into plain `events`, `flows` groups those by the CPU data that they share, and `work` says what
each group is. `tracer` runs this for one step at a time.
"""

from .tracer import TorchTracer

__all__ = ["TorchTracer"]
