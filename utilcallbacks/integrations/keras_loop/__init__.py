"""Follows a hand-written loop over Keras models, on TensorFlow, JAX or torch."""
