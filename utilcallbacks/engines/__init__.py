"""What each deep learning framework can tell about a model and its steps.

An engine answers for one framework: where the weights are, what the allocator holds, what was
compiled, how the input pipeline is set up, and which ops ran on the CPU.

- `base`: the interfaces `Engine`, `Tracer` and `DeviceStream`. Start here.
- `torch/`, `tensorflow/`, `jax/`: the three engines. Each imports its framework, and no other.
  The `traits` module in each is plain data for the rules, and imports none.
- `keras_model/`: reads a Keras model in the same way on every backend.
- `keras_backend`, `for_keras`: name a Keras model's backend, and build its engine.
- `weights`, `shapes`, `stacks`, `libraries`, `pools`, `optional`: helpers that the engines share.
"""
