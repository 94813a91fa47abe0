"""The engine for torch, under Lightning, Keras or a hand-written loop.

- `engine`: `TorchEngine` and `KerasTorchEngine`, which the other modules serve.
- `tensors`: where the weights and other state are.
- `devices`: the GPUs and their allocator.
- `stream`, `capture`: timing events and idle queries that never break a CUDA graph capture.
- `loaders`: how a DataLoader is set up.
- `compiles`: `torch.compile`'s compiles and cuDNN's autotuning.
- `tracing/`: the ops of single steps.
- `build`, `trial`: what the installation can reach, and a test op for `doctor`.
- `private`: the private API that is used outside `tracing/`.
"""
