"""`python -m tools.simcuda COMMAND...` runs the command, and its children, on the stand-in."""

import os
import sys

from .build import environment

if not sys.argv[1:]:
    sys.exit(__doc__)
os.execvpe(sys.argv[1], sys.argv[1:], environment())
