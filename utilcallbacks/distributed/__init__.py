"""A fit that is one rank of a job. Ranks talk through the job's store, never in a collective."""
