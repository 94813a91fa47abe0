"""What the monitor costs, from paired, interleaved runs."""
