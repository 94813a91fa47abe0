"""A run's report, built during training or from its record, and the ways to show it."""
