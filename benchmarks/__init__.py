"""Measurements of the package. Run one as `python -m benchmarks.NAME`."""
