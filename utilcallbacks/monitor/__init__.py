"""Monitors one fit: runs the collectors, keeps the record, and logs what the rules find.

An integration uses `base.MonitorBase` and `run_monitor.RunMonitor`, and nothing behind them:

    collectors.py   makes the collectors, and registers each with the guard
    scheduler.py    runs the work that is due after some steps, and at an epoch's end
    watcher.py      the background thread that looks at the training thread
    tracing.py      starts and ends the traced steps
    readings.py     records what seldom changes: placement, settings, hardware
    windows.py      cuts the collectors' measurements into windows
    epochs.py       works out an epoch's metrics and its line
    recorder.py     appends evidence to the run and its file
    reporter.py     runs the rules on the run, and logs their findings
"""
