"""Follows a hand-written PyTorch loop, where no Trainer is there to say what it is doing.

Nothing here puts a hook on the model or replaces a method of `Tensor`: a copy of the model would
take the hook with it, and torch.compile and tensor subclasses would see either.
"""
