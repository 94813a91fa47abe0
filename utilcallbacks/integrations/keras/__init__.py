"""Follows the loop of Keras's `fit`."""
