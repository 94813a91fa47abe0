"""Every op in torch's own database gives the same result under the tracer. Needs `expecttest`."""

import itertools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.scenarios.device import DEVICE
from utilcallbacks.probes.sites import Sources
from utilcallbacks.probes.torch.tracing import TorchTracer

SAMPLES = 6  # of each op
PARTS = 4
# With their gradients these crash the simulated device, also with no tracer.
NOT_SIMULATED = ("polar", "fft.hfft", "fft.ifft", "fft.ihfft", "linalg.eig")


def outcome(op, index, device, tracer):
    """The op's results and gradients on one sample, or the type of its error."""
    torch.manual_seed(0)
    samples = op.sample_inputs(device, torch.float32, requires_grad=op.supports_autograd)
    sample = next(itertools.islice(samples, index, None), None)
    if sample is None:
        return None
    assert tracer is None or tracer.begin("train", None)
    try:
        results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
        inputs = [t for t in tree_leaves((sample.input, sample.args)) if needs_grad(t)]
        sums = [t.sum().real for t in results if needs_grad(t)]
        if inputs and sums:
            results += torch.autograd.grad(sums, inputs, allow_unused=True)
        return [t.detach().cpu() if torch.is_tensor(t) else t for t in results]
    except Exception as error:
        return type(error)
    finally:
        if tracer is not None:
            tracer.end()  # raises what the recording met


def needs_grad(value):
    return torch.is_tensor(value) and value.requires_grad


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("on_device", [False, True], ids=["cpu", "device"])
def test_no_op_changes_under_the_tracer(on_device, part):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    device = DEVICE if on_device else "cpu"
    tracer = TorchTracer([], [], Sources())
    ops, cases, changed = set(), 0, []
    warnings.simplefilter("ignore")
    for op in op_db[part::PARTS]:
        # Uninitialized memory differs from call to call.
        if torch.float32 not in op.supported_dtypes("cpu") or "empty" in op.name:
            continue
        if device == "sim" and op.name.startswith(NOT_SIMULATED):
            continue
        for index in range(SAMPLES):
            try:
                plain = outcome(op, index, device, None)
            except (RuntimeError, TypeError):  # the device cannot make the sample
                break
            if plain is None:
                break
            if isinstance(plain, type):
                continue
            ops.add(op.full_name)
            cases += 1
            traced = outcome(op, index, device, tracer)
            try:
                torch.testing.assert_close(
                    *([v for v in side if not isinstance(v, str)] for side in (traced, plain)),
                    equal_nan=True,
                )
            except (AssertionError, TypeError) as error:
                changed.append((op.full_name, index, str(error)[:200]))
    tracer.close()
    print(f"{len(ops)} ops and {cases} cases on {device}")
    assert len(ops) > 400 / PARTS
    assert changed == []
