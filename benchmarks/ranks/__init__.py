"""What a job of many ranks costs the rank that merges them."""
