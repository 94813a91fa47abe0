"""torch with no device. The simulated NVML decides whether the machine has a card."""

from tests.simgpu import nvml

nvml.install()
