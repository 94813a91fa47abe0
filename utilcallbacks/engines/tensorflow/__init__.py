"""Evidence from TensorFlow."""
