"""The engine for Keras on TensorFlow.

- `engine`: `TensorFlowEngine`, which the other modules serve.
- `devices`: which GPUs hold a variable, and their allocators.
- `compiles`, `functions`: retracing and XLA's compiles, and the `tf.function`s of a step.
- `pipeline`: the stages of a `tf.data` pipeline.
- `build`, `trial`: what the installation can reach, and a test op for `doctor`.
- `private`: every use of TensorFlow's private API.

`tracer` finds the ops that ran on the CPU. It reads a graph with `placed` (helped by `graphs`), or
watches an eager step with `eager`. Both give the `HostOp`s of `ops`. `work` then finds each op's
cause, and `scopes` the `with` statement that pinned it.
"""
