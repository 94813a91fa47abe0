"""Generates docs/findings/ and docs/api/ from the package's docstrings."""
