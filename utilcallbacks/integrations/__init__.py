"""Follows each framework's training loop, with one folder for each.

An integration tells `RunMonitor` what the loop is doing, and uses nothing behind that facade. Its
`framework.py` says what the framework can do. No `__init__.py` here imports anything, since the
folders are scanned where no framework is installed.
"""
