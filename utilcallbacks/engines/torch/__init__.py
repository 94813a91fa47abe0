"""Evidence from torch, under Lightning, Keras or a hand-written loop."""
