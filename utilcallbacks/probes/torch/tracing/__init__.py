"""The ops of single torch steps.

`recorder` turns each op into plain `events`, `flows` groups those by the CPU data that they share,
and `work` says what each group is. `tracer` runs this for one step at a time.
"""

from .tracer import TorchTracer

__all__ = ["TorchTracer"]
