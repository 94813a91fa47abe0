"""A run's report, from a live fit or from its record."""
