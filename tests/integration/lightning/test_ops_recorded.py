"""The tracer's tables against what physical GPUs did."""

import csv
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.marks import not_on_simcuda
from tools.device import DEVICE
from utilcallbacks.engines.torch.tracing import TorchTracer, kinds, private
from utilcallbacks.engines.torch.tracing.callers import Callers
from utilcallbacks.engines.torch.tracing.events import Caller, Event, Operand
from utilcallbacks.engines.torch.tracing.work import classify
from utilcallbacks.runtime.sites import Sources

RECORDED = Path(__file__).parents[2] / "recorded"
RUNS = [json.loads(line) for line in (RECORDED / "healthy-ops.jsonl").read_text().splitlines()]
WAITS = {
    row["case"]: row["waits"] == "1"
    for row in csv.DictReader((RECORDED / "waits.tsv").read_text().splitlines(), delimiter="\t")
}


def replay(seen, shared):
    """The recording has no addresses: try CPU tensors all apart, and all alike ones shared."""
    callers, memories = Callers(Sources()), {}

    def operand(text):
        device, dtype, elements = text.split(":")
        memory = memories.setdefault(text if shared else len(memories), len(memories) + 1)
        size = int(elements) * getattr(torch, dtype).itemsize
        return Operand(device != "cpu", dtype, int(elements), size, memory * (device == "cpu"))

    for row in seen:
        name = row["op"].split(".")[1]
        op = private.schema_of(f"aten::{name}")
        inputs, outputs = (tuple(map(operand, row[side])) for side in ("inputs", "outputs"))
        kind = kinds.kind_of(name, op.view, inputs, outputs)
        frames = (frame.split(":") for frame in row["stack"])
        caller = callers.of((f"/env/{file}", function, 1) for file, function in frames)
        caller = Caller("framework") if caller.role == "backward" else caller
        wait = "scalar-read" if name in kinds.READS and inputs[0].on_gpu else None
        yield from [Event(name, kind, inputs, outputs, caller, wait)] * row["count"]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("run", RUNS, ids=lambda run: run["run"])
def test_a_healthy_recorded_step_has_no_work_of_the_users(run, shared):
    found = classify(list(replay(run["seen"], shared)))
    assert [work for work in found.work if not work.library] == []
    assert (found.uploads, found.cpu_ops) == ([], 0)


def test_the_replay_flags_the_same_ops_in_the_users_own_code():
    packed = next(run["seen"] for run in RUNS if run["run"] == "packed LSTM")
    own = [{**row, "stack": ["train.py:step"]} for row in packed if "_pack" not in row["op"]]
    (work,) = classify(list(replay(own, shared=True))).work
    assert (work.code, work.library, work.op) == ("cpu-op", None, "sort")


def calls():
    """The recorded calls. `x` is a matrix, `m` its mask and `i` indices, all on the device."""
    x = (torch.eye(8) * 4 + 1).to(DEVICE)
    m, i = x > 2, torch.tensor([0, 1, 1, 3], device=DEVICE)
    row, host, two = x[0], torch.ones(1024), torch.tensor(2.0)
    pinned, on_host = host.pin_memory(), i.cpu()
    linalg, distributions = torch.linalg, torch.distributions
    sized = {
        f"up_nonblocking_pageable_{k}k": lambda k=k: torch.empty(k * 256).to(
            DEVICE, non_blocking=True
        )
        for k in (4, 64, 256, 1024, 2048, 4096, 16384, 65536)
    }
    return sized | {
        "item": lambda: x[0, 0].item(),
        "cpu": x.cpu,
        "cpu_nonblocking": lambda: x.to("cpu", non_blocking=True),
        "tolist": x.tolist,
        "bool": lambda: bool(x[0, 0]),
        "up_blocking_4k": lambda: host.to(DEVICE),
        "up_pinned_nonblocking": lambda: pinned.to(DEVICE, non_blocking=True),
        "up_pinned_blocking": lambda: pinned.to(DEVICE),
        "tensor_scalar": lambda: torch.tensor(1.0, device=DEVICE),
        "tensor_list": lambda: torch.tensor([1.0, 2.0], device=DEVICE),
        "full": lambda: torch.full((4,), 1.0, device=DEVICE),
        "arange": lambda: torch.arange(4, device=DEVICE),
        "cpu_scalar_operand": lambda: x * two,
        "mask": lambda: x[m],
        "mask_set_scalar": lambda: x.clone().__setitem__(m, 0),
        "set_element": lambda: x.clone()[0, 0].copy_(two),
        "set_row": lambda: x.clone()[0].fill_(two),
        "index_set_scalar": lambda: x.clone().index_put_((i,), two),
        "index_gpu": lambda: x[i],
        "index_cpu": lambda: x[on_host],
        "index_list": lambda: x[[0, 1]],
        "index_0dim": lambda: x[i[0]],
        "slice_by_tensor": lambda: x[: i[1]],
        "nonzero": x.nonzero,
        "where1": lambda: torch.where(m),
        "where3": lambda: torch.where(m, x, 0),
        "masked_select": lambda: x.masked_select(m),
        "masked_fill": lambda: x.masked_fill(m, 0),
        "masked_scatter": lambda: x.masked_scatter(m, x),
        "unique": i.unique,
        "unique_consecutive": i.unique_consecutive,
        "bincount": i.bincount,
        "histc": x.histc,
        "histc_range": lambda: x.histc(4, 0, 9),
        "repeat_interleave_t": lambda: i.repeat_interleave(i),
        "repeat_interleave_int": lambda: i.repeat_interleave(2),
        "equal": lambda: x.equal(x),
        "allclose": lambda: x.allclose(x),
        "isin": lambda: torch.isin(i, i),
        "one_hot": lambda: F.one_hot(i),
        "multinomial_rep": lambda: row.multinomial(2, replacement=True),
        "randperm": lambda: torch.randperm(4, device=DEVICE),
        "normal_tensor_std": lambda: torch.normal(x, x),
        "Normal": lambda: distributions.Normal(x, x, validate_args=True),
        "Categorical": lambda: distributions.Categorical(logits=x, validate_args=True),
        "sort": x.sort,
        "topk": lambda: x.topk(2),
        "median": x.median,
        "mode": x.mode,
        "quantile": lambda: x.quantile(0.5),
        "cov": x.cov,
        "cdist": lambda: torch.cdist(x, x),
        "cross_entropy": lambda: F.cross_entropy(x[:4], i),
        "embedding": lambda: F.embedding(i, x),
        "ctc": lambda: F.ctc_loss(x[:, None], i[None, 1:], (8,), (3,)),
        "fft": lambda: torch.fft.rfft(x),
        "inv": lambda: linalg.inv(x),
        "inv_ex": lambda: linalg.inv_ex(x),
        "solve": lambda: linalg.solve(x, x),
        "cholesky": lambda: linalg.cholesky(x),
        "cholesky_ex": lambda: linalg.cholesky_ex(x),
        "svd": lambda: linalg.svd(x),
        "eigh": lambda: linalg.eigh(x),
        "eig": lambda: linalg.eig(x),
        "qr": lambda: linalg.qr(x),
        "det": lambda: linalg.det(x),
        "pinv": lambda: linalg.pinv(x),
        "lstsq": lambda: linalg.lstsq(x, x),
        "matrix_exp": lambda: linalg.matrix_exp(x),
        "one_hot_n": lambda: F.one_hot(i, 4),
        "multinomial": lambda: row.multinomial(2),
        "memory_stats": torch.get_device_module(DEVICE).memory_stats,
        "synchronize": torch.accelerator.synchronize,
    }


@pytest.mark.parametrize("inference", [False, True], ids=["no_grad", "inference_mode"])
@not_on_simcuda("has no cuFFT and no cuSOLVER")
def test_the_calls_that_wait_are_those_that_waited_on_an_h100(inference):
    cases, found = calls(), {}
    # The simulator lacks two of these, and emptying the cache is not an op.
    assert set(WAITS) - set(cases) == {"to_sparse", "mem_get_info", "empty_cache"}
    for name, call in cases.items():
        tracer = TorchTracer([], [], Sources())
        with torch.inference_mode(inference), torch.no_grad():
            assert tracer.begin("train", None)
            try:
                call()
            finally:
                tracer.end()
                tracer.close()
        found[name] = bool(tracer.syncs)
    assert found == {name: WAITS[name] for name in cases}
