"""Finds the folder that a user means by a relative path."""

import os
import sys
from pathlib import Path

from .interrupts import suppress


def absolute(path: str) -> Path:
    """The path from the working directory, or in a Ray worker from that of the job's driver."""
    return Path(os.path.abspath(os.path.join(_ray_drivers_folder() or "", path)))


def _ray_drivers_folder() -> str | None:
    """None unless Ray Train or Tune has moved this process into Ray's temporary folder.

    Ray puts the driver's working directory last on the import path that it gives its workers. It
    gives them none if the job has a `working_dir`, or comes from a remote client.
    """
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    if worker is not None:
        with suppress(AttributeError, IndexError, OSError):  # Ray has no public call for these
            artifacts = Path(worker.node.get_session_dir_path(), "artifacts").resolve()
            if Path.cwd().is_relative_to(artifacts):
                return str(worker.core_worker.get_job_config().py_driver_sys_path[-1])
    return None
