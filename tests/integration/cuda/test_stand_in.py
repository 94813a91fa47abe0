"""The stand-in notices what the other scenarios rely on it to notice."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.integration.cuda import captures
from tests.integration.cuda.captures import GLOBAL, RELAXED, THREAD_LOCAL

pytestmark = pytest.mark.usefixtures("stand_in")


def breaks(stream, mode, call, callers_mode):
    """Whether `call`, on another thread, breaks a capture. torch is not told of the capture."""

    def other():
        captures.exchange_mode(callers_mode)
        call()

    cuda, handle = captures.driver(), ctypes.c_void_p(stream.cuda_stream)
    assert cuda.cudaStreamBeginCapture(handle, mode) == 0
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(other).exception() is not None
    broken = cuda.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p())) != 0
    cuda.cudaGetLastError()
    assert broken == refused
    return broken


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("callers_mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_a_query_breaks_a_capture_if_both_threads_are_in_global_mode(mode, callers_mode):
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    event.synchronize()
    for call in (event.query, lambda: event.elapsed_time(event), torch.cuda.default_stream().query):
        broken = breaks(torch.cuda.Stream(), mode, call, callers_mode)
        assert broken == (mode == callers_mode == GLOBAL)


def test_what_conflicts_with_a_capture_breaks_it_in_every_mode():
    side, default, event = torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Event()
    assert breaks(side, RELAXED, side.query, RELAXED)
    assert breaks(side, RELAXED, lambda: (event.record(side), event.query()), RELAXED)
    assert breaks(captures.blocking_stream(), RELAXED, default.query, RELAXED)


def test_a_kernel_keeps_the_stream_busy_and_a_read_waits_for_it(stand_in):
    one = torch.ones((), device="cuda")
    before = stand_in.stats()
    stand_in.launch(0.3)
    assert not torch.cuda.current_stream().query()
    one.item()
    after = stand_in.stats()
    assert after["now"] - before["now"] >= 0.3
    assert after["busy_s"] - before["busy_s"] == pytest.approx(0.3, abs=0.001)
    assert (after["syncs"] - before["syncs"], after["d2h_bytes"] - before["d2h_bytes"]) == (1, 4)


def test_ops_give_the_cpus_numbers():
    def gradient(device):
        weight = torch.linspace(-1, 1, 12).view(3, 4).to(device).requires_grad_()
        (weight @ weight.T).tanh().square().sum().backward()
        return weight.grad.cpu()

    assert torch.equal(gradient("cuda"), gradient("cpu"))
