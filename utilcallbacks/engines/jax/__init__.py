"""The engine for Keras on JAX.

- `engine`: `JaxEngine`, which the other modules serve.
- `devices`: which GPUs hold an array, and their allocators.
- `tracer`, `program`: get a step's jaxpr, and find the host work in it.
- `compiles`: JAX's compile events.
- `build`, `trial`: what the installation can reach, and a test op for `doctor`.
- `private`: every use of JAX's private API.
"""
