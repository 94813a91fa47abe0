"""Is training on the GPU, and why is it slow?

Add `utilcallbacks.lightning.GPUMonitor` or `utilcallbacks.keras.GPUMonitor` to a fit's callbacks,
and read the answer in its log. Importing this package imports no framework.
"""

from ._version import __version__
from .records.findings import EpochReport, Finding, FindingError, Verdict
from .reports.loading import RecordError, load
from .reports.report import RunReport

__all__ = [
    "EpochReport",
    "Finding",
    "FindingError",
    "RecordError",
    "RunReport",
    "Verdict",
    "__version__",
    "load",
]
