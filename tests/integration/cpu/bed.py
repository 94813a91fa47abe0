"""torch with no device. The simulated NVML decides whether the machine has a GPU."""

from tools.simgpu import nvml

nvml.install()
