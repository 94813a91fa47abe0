"""What a framework says: placement, allocator, compile and pipeline evidence, by engine."""
