"""Follows a Lightning `Trainer`'s loop."""
