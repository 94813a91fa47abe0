"""The rules about a job of several processes."""
