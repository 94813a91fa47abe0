"""Gathers a fit's evidence, with one file for each kind.

A collector judges nothing and logs nothing. It may raise: `monitor/collectors.py` registers each
with the guard, which then turns it off, and its methods return None from there on. A collector
belongs to the training thread unless its docstring names another.
"""
