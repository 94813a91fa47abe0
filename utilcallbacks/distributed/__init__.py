"""Everything about a fit that is one rank of a job of several processes.

Ranks talk through the job's key-value store, and never in a collective. One of them leads: it
merges the others' findings and metrics, and writes the job's log.

    single_process.py     what the monitor asks of a job; by itself, a process on its own
    job_rank.py           the same for one rank, which is a `leader.py` or a `follower.py`
    job.py, torch/        what a framework tells of its job, its store and its collectives
    store_client.py       the thread that calls the store, with `store_keys.py` and `messages.py`
    epoch_exchange.py     the exchange of each epoch's metrics, which `metrics.py` combines
    collective_timer.py   the time that this rank spends in collectives
    locator.py, hang.py   where each rank is when the job stalls, and which one it waits for
    summary.py, ranks.py  a rank's fit in brief, and its row in the report

The entries and messages are defined in `records/job.py`, with the rest of the schema. `straggler`
and `communication-bound` are files in `rules/`, like every finding.
"""
