"""NVIDIA's GPUs, read through NVML, the library behind nvidia-smi."""

from .backend import NvidiaBackend

BACKEND = NvidiaBackend
