"""Runs the cases of torch's own test databases with and without the tracer, and compares each bit.

    python -m tests.integration.lightning.sweep [--sample] [--on-device] [--part I/N]

It prints one line of JSON. It has a process to itself, as importing the databases changes torch's
settings. They need the package `expecttest`.
"""

import argparse
import json
import random
import sys
import warnings
from collections import Counter
from functools import partial

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as ops
from torch.testing._internal import common_utils
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves

from tools.device import DEVICE
from utilcallbacks.engines.torch.tracing import TorchTracer, session
from utilcallbacks.runtime.sites import Sources

FOREACH = [op for name, db in vars(ops).items() if name.endswith("_op_db") for op in db]
FOREACH = [op for op in FOREACH if op.name.startswith("_foreach")]
# The sample always has these, which a dispatch mode changes.
SENSITIVE = ("linalg.svdvals", "linalg.eigvalsh", "prod", "nn.functional.ctc_loss", "_foreach_add")
SAMPLE = {"op_db": 40, "module_db": 8, "optim_db": 6}  # entries
SAMPLED_CASES = 4  # of each
# With their gradients these, among others, crash the simulated device, also with no tracer.
NOT_SIMULATED = ("polar", "fft.hfft", "fft.ifft", "fft.ihfft", "linalg.eig", "istft")


def bits(value):
    """All that can differ in a value."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if not torch.is_tensor(value):
        return repr(value) if isinstance(value, int | float | complex | str) else type(value)
    version, value = value._version, value.detach()
    if value.is_nested:
        return version, [bits(part) for part in value.unbind()]
    strides = value.stride() if value.layout == torch.strided else None
    dense = value.cpu().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
    return version, value.dtype, value.shape, strides, flat.view(torch.uint8).numpy().tobytes()


def with_gradients(function, *inputs):
    """The results, the inputs afterwards, and their gradients."""
    results = tree_leaves(function())
    inputs = tree_leaves(inputs)
    needing = [t for t in inputs if torch.is_tensor(t) and t.requires_grad]
    roots = [t for t in results if torch.is_tensor(t) and t.requires_grad]
    if needing and roots:
        sums = [(t.to_dense() * 0.37).sum().real for t in roots]
        results += torch.autograd.grad(sums, needing, allow_unused=True)
    return results + inputs


def call_op(op, sample):
    arguments = sample.input, *sample.args
    return with_gradients(partial(op, *arguments, **sample.kwargs), arguments, sample.kwargs)


def op_cases(op, device):
    dtypes = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in dtypes or not dtypes else min(dtypes, key=str)
    differentiable = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    for sample in op.sample_inputs(device, dtype, requires_grad=differentiable):
        if sample.kwargs.get("driver") != "gelsy":  # this `lstsq` differs from call to call
            yield partial(call_op, op, sample)
    if op.inplace_variant:
        for sample in op.sample_inputs(device, dtype):
            yield partial(call_op, op.inplace_variant, sample)
    for error in op.error_inputs(device) if op.error_inputs_func else ():
        yield partial(call_op, op, error.sample_input)


def call_module(info, case, device, training):
    made, given = case.constructor_input, case.forward_input
    module = info.module_cls(*made.args, **made.kwargs).to(device).train(training)
    with torch.set_grad_enabled(training):  # without gradients, transformers take a fast path
        run = partial(module, *given.args, **given.kwargs)
        results = with_gradients(run, given.args, given.kwargs, list(module.parameters()))
    return results + list(module.buffers())


def module_cases(info, device):
    for training in (True, False):
        options = {"dtype": torch.float32, "requires_grad": training, "training": training}
        for case in info.module_inputs_func(info, device=device, **options):
            if case.forward_input is not None:
                yield partial(call_module, info, case, device, training)


def call_optimizer(info, options, device):
    weights = [torch.randn(4, 3).to(device).requires_grad_() for _ in range(3)]
    optimizer = info.optim_cls(weights, **options)

    def closure():
        optimizer.zero_grad()
        loss = sum(weight.sin().sum() for weight in weights)
        loss.backward()
        for weight in weights if info.only_supports_sparse_grads else ():
            weight.grad = weight.grad.to_sparse()
        return loss

    losses = [optimizer.step(closure) for _ in range(3)]
    return tree_leaves((losses, weights, [w.grad for w in weights], list(optimizer.state.values())))


def optimizer_cases(info, device):
    for case in info.optim_inputs_func(device=device):
        for way in (*info.supported_impls, None):
            yield partial(call_optimizer, info, case.kwargs | ({way: True} if way else {}), device)


def outcomes(cases, limit, tracer=None):
    """Of each case, the bits of what it gives, or its error. Making the cases is not traced."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    found = []
    try:
        for number, case in zip(range(limit), cases(), strict=False):
            torch.manual_seed(number)
            found.append(outcome(case, tracer))
    except TracerFailed:
        raise
    except Exception:  # the device cannot make the next case
        pass
    return found


class TracerFailed(Exception):
    pass


def outcome(case, tracer):
    if tracer and not tracer.begin("train", None):
        raise TracerFailed("it declined")
    try:
        results = case()
    except Exception as error:
        results = [type(error).__name__, str(error).partition("\nException raised from")[0]]
    try:
        unseen = tracer and tracer.end().unseen
    except Exception as error:
        raise TracerFailed from error
    if unseen:
        raise TracerFailed(unseen)
    return [*map(bits, results), bits(torch.get_rng_state())]


def entries(sample, device):
    """Each database's name, an entry's name, and a function that gives its cases."""
    databases = {
        "op_db": [(op.full_name, partial(op_cases, op, device)) for op in ops.op_db + FOREACH],
        "module_db": [(m.name, partial(module_cases, m, device)) for m in module_db],
        "optim_db": [(o.name, partial(optimizer_cases, o, device)) for o in optim_db],
    }
    for database, everything in databases.items():
        # What an uninitialized tensor holds differs from call to call.
        everything = [entry for entry in everything if "empty" not in entry[0]]
        if device == "sim":
            everything = [entry for entry in everything if not entry[0].startswith(NOT_SIMULATED)]
        drawn = dict(random.Random(0).sample(everything, SAMPLE[database]))
        for name, cases in everything:
            if not sample or name in drawn or name in SENSITIVE:
                yield database, name, cases


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--sample", action="store_true", help="a seeded sample, not everything")
    parser.add_argument("--on-device", action="store_true", help="not on the CPU")
    parser.add_argument("--part", default="0/1", help="every Nth entry, from the Ith")
    arguments = parser.parse_args()
    first, stride = map(int, arguments.part.split("/"))
    limit = SAMPLED_CASES if arguments.sample else 1_000_000
    warnings.simplefilter("ignore")
    session.MAX_HOOK_SECONDS = session.MAX_READ_SECONDS = 3600  # so that all of each case is traced

    # For each entry torch searches the stack for a unittest case, which takes most of the time.
    common_utils.extract_test_fn = lambda: None

    counts, changed, unstable = Counter(), [], []
    chosen = list(entries(arguments.sample, DEVICE if arguments.on_device else "cpu"))
    for database, name, cases in chosen[first::stride]:
        print(name, file=sys.stderr)  # in case it crashes
        tracer = TorchTracer([], [], Sources())
        runs = outcomes(cases, limit), outcomes(cases, limit, tracer), outcomes(cases, limit)
        tracer.close()
        counts[f"{database} entries"] += bool(runs[0])
        for number, (alone, traced, again) in enumerate(zip(*runs, strict=True)):
            if alone != again:  # it does not repeat itself without the tracer either
                unstable.append(f"{name} {number}")
                continue
            counts[f"{database} cases"] += 1
            counts[f"{database} errors"] += isinstance(alone[0], str) and "Error" in alone[0]
            if traced != alone:
                changed.append(f"{name} {number}")
    print(json.dumps({"counts": counts, "changed": changed, "unstable": unstable}))


if __name__ == "__main__":
    main()
