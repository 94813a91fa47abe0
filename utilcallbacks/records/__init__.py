"""Frozen, typed evidence and findings. This layer imports nothing else of the package."""
