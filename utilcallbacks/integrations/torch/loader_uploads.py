"""Times the upload that Accelerate's and Fabric's loaders make while a batch is fetched.

A blocking copy waits for all the work that is queued on the GPU. Left in the fetch, that wait
would count as the loader's time.
"""

import sys

from ...monitor.run_monitor import RunMonitor

# Each module's loaders call this function, and nothing else in the module does.
_UPLOADS = (
    ("accelerate.data_loader", "send_to_device"),
    ("lightning.fabric.wrappers", "move_data_to_device"),
    ("lightning_fabric.wrappers", "move_data_to_device"),
)


def time_loader_uploads(run: RunMonitor) -> None:
    """Counts those calls as the transfer phase, until the fit ends."""
    patches = run.patches()
    transfer = run.phase("transfer", mode=None)
    for module_name, name in _UPLOADS:
        module = sys.modules.get(module_name)
        if hasattr(module, name):
            patches.wrap(module, name, transfer.around)
