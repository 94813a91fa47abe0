"""Pure functions from evidence to findings, a file for each family."""
