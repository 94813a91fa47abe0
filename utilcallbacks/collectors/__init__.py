"""Gathers a fit's evidence, with one file for each kind."""
