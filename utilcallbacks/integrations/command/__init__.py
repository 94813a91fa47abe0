"""Stands for any program that `utilcallbacks run` watches from outside."""
