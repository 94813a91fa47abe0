"""Where results go: the log, the metrics for loggers and the JSONL record."""
