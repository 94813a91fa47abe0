"""What `doctor` makes of a probe's result."""

import pytest

from utilcallbacks.cli.doctor import judge
from utilcallbacks.cli.probe import ProbeResult
from utilcallbacks.records.environment import Build, ListedGpu, Machine

WITH_GPU = Machine("Linux", cards=(ListedGpu("NVIDIA A100", (8, 0)),), driver_cuda=(11, 4))
NO_GPU = Machine("Linux", nvml_error=12, nvidia_on_bus=0)


def test_a_machine_without_a_gpu_is_no_failure():
    answer = judge("torch", NO_GPU, ProbeResult("done", build=Build("torch", "2.6"), device="cpu"))
    assert (answer.status, answer.message) == ("no-gpu", "No GPU was found on this machine.")


def test_the_cause_is_that_of_gpu_not_used():
    build = Build("torch", "2.6", target="cuda", cuda=(12, 4))
    answer = judge("torch", WITH_GPU, ProbeResult("done", build=build, device="cpu"))
    assert (answer.status, answer.cause) == ("unreachable", "driver-too-old")
    assert "11.4" in answer.message and "12.4" in answer.message


@pytest.mark.parametrize(
    ("kernels", "failure", "cause", "advice"),
    [
        (("sm_90",), "raised RuntimeError: no kernel image", "unsupported-card", "older build"),
        (("sm_80",), "raised RuntimeError: CUDA error: out of memory", None, "card is full"),
    ],
)
def test_a_listed_gpu_on_which_the_op_fails(kernels, failure, cause, advice):
    build = Build("torch", "2.6", 1, target="cuda", kernels=kernels)
    answer = judge("torch", WITH_GPU, ProbeResult("op", build=build, failure=failure))
    assert answer.status != "ok"
    assert answer.cause == cause
    assert advice in answer.advice
