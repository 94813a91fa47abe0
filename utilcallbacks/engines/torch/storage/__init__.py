"""How the libraries for large models store a weight, where its own size and device do not tell.

- `shard`: this rank's part of a tensor, and that of a `DTensor`.
- `packed`: quantized weights, and tensor subclasses that wrap their data.
- `fsdp`: the shards of torch's FSDP.
- `zero`: DeepSpeed's shards, and its optimizer's copies of the weights.
- `hooks`: the weights that Accelerate's hooks keep on the CPU or on disk.

Each reads its library's attributes, private ones too. None imports a library, calls one that could
gather or load a tensor, or touches a tensor's data.
"""
