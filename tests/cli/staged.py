"""The command line on a simulated driver that the watched program scripts.

The program writes lines of `key value` to the file that `$DRIVER` names, as for `nvml.put`. The
first argument says whether the machine is a "container" or a "host".
"""

import os
import sys
import threading

from tools.simgpu import nvml
from utilcallbacks.cli.main import main
from utilcallbacks.hardware import machine


def _obey(lines):
    for key, value in map(str.split, lines):
        nvml.put(key, int(value))


if __name__ == "__main__":
    nvml.install()
    machine._in_container = lambda root: sys.argv[1] == "container"
    read, write = os.pipe()
    os.set_inheritable(write, True)
    os.environ["DRIVER"] = f"/dev/fd/{write}"
    threading.Thread(target=_obey, args=(os.fdopen(read),), daemon=True).start()
    sys.exit(main(sys.argv[2:]))
