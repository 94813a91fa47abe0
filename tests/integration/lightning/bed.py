"""torch with a GPU: Lightning, and hand-written loops."""

import tools.device  # noqa: F401 (importing it adds the device)
