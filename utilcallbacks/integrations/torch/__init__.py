"""Follows a hand-written PyTorch loop, where no Trainer is there to say what it is doing.

Nothing here puts a hook on the model or replaces a method of `Tensor`: a copy of the model would
take the hook with it, and torch.compile and tensor subclasses would see either.

- `loop`: `HandLoop`, which `checkpoints`, `transfers`, `pass_kind` and `models` serve.
- `discovery`: finds a loop in which no loader is wrapped, from what `taps` hears.
- `script`: the monitor of `utilcallbacks run`, which finds the model by `search`.
- `last_placement`: what `run` can say where no loop is found.
"""
