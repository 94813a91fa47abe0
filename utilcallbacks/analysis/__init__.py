"""Folds a record's entries into totals, and works out where the time went."""
