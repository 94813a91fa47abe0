"""Simulated GPUs for the tests, the examples and the benchmarks."""
