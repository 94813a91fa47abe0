"""The record of a run: its frozen schema, its reader and its writer, and the types of findings.

This layer imports nothing else of the package but its version.
"""
