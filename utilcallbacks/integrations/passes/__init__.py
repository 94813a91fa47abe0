"""Follows a hand-written loop in any framework, through its passes over the data."""
