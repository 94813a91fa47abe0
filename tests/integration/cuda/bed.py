"""What only torch's CUDA build has: graphs, streams and contexts. It runs under `-m gpu` alone."""

import tools.device  # noqa: F401 (importing it prepares the device)
