"""Times what Accelerate's and Fabric's loaders do in a fetch, other than making the batch.

A blocking copy waits for all the work that is queued on the GPU, and a broadcast for the other
ranks. Left in the fetch, those waits would count as the loader's time.
"""

import sys

from ...monitor.run_monitor import RunMonitor
from ...records.timing import PhaseKind

# Each module's loaders call the function, and nothing else in the module does.
_CALLS: tuple[tuple[str, str, PhaseKind], ...] = (
    ("accelerate.data_loader", "send_to_device", "transfer"),
    ("lightning.fabric.wrappers", "move_data_to_device", "transfer"),
    ("lightning_fabric.wrappers", "move_data_to_device", "transfer"),
    # With `dispatch_batches`, rank 0 makes every rank's batch and hands it out.
    ("accelerate.data_loader", "broadcast", "loop"),
    ("accelerate.data_loader", "broadcast_object_list", "loop"),
)


def time_loader_uploads(run: RunMonitor) -> None:
    """Counts each of those calls as its phase, until the fit ends."""
    patches = run.step_patches()
    for module_name, name, kind in _CALLS:
        module = sys.modules.get(module_name)
        if hasattr(module, name):
            patches.wrap(module, name, run.phase(kind, mode=None).around)
