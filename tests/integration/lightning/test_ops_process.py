"""What tracing leaves in the process and in its forks: nothing."""

import os
import sys

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.integration.kit import run_script
from tests.integration.lightning.ops_kit import Head, Net, fit, is_traced, only

pytestmark = pytest.mark.harmless


def observers():
    return is_traced(), sys.gettrace() is not None, sys.getprofile() is not None, repr(os.fork)


class Observers(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return observers()


def test_a_worker_that_is_forked_in_a_traced_step_is_not_traced():
    def forks(self, h):
        if is_traced():
            loader = DataLoader(Observers(), None, num_workers=1, multiprocessing_context="fork")
            in_workers.extend(map(tuple, loader))
        return torch.tanh(h.cpu()).to(h.device)

    in_workers = []
    assert only(fit(Net(Head(forks)))).op == "tanh"
    assert set(in_workers) == {observers()}


def test_it_prints_nothing_and_a_later_fork_can_exit(tmp_path):
    done = run_script(
        tmp_path,
        """
        import os, signal, sys, torch
        from utilcallbacks.runtime.sites import Sources
        from utilcallbacks.engines.torch.tracing import TorchTracer

        older, tracer = torch.ones(100), TorchTracer([], [], Sources())
        torch.compiler.reset()  # imports the compiler, which sets variables of its own
        environment = dict(os.environ)
        print("traced from here", file=sys.stderr, flush=True)
        tracer.begin("train", None)
        del older
        torch.ones(100).sin()
        assert tracer.end().cpu_ops == 2
        assert dict(os.environ) == environment
        print("to here", file=sys.stderr, flush=True)
        if not (child := os.fork()):
            signal.alarm(30)
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """,
    )
    assert done.stdout == "7\n", done.stderr
    assert "traced from here\nto here\n" in done.stderr
