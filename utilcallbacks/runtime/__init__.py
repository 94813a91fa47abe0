"""Tools for observing a Python program without changing it: patches, frames, threads, time."""
