"""Evidence from JAX."""
