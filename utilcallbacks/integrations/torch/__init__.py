"""What a hand-written loop is doing, when no Trainer is there to say.

Nothing here puts a hook on the model or replaces a method of `Tensor`: a copy of the model would
take the hook with it, and torch.compile and tensor subclasses would see either.
"""
