"""torch with a GPU, under Hugging Face's Trainer."""

import tools.device  # noqa: F401 (importing it adds the device)
