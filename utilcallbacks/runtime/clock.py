"""The one clock. Call it as `clock.now()`, so that a test can put virtual time in its place."""

import time

# Seconds since an arbitrary start. It never goes back.
now = time.perf_counter
