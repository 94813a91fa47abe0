"""On CUDA's own paths a monitored fit gives the same weights, and adds no wait and no context."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from tests.integration.kit import run_script, whole
from tests.integration.kit_lightning import Net, loader, trainer
from tests.integration.lightning.loop_kit import Job
from utilcallbacks import lightning
from utilcallbacks.torch import GPUMonitor

COUNTERS = ("syncs", "kernels", "h2d_bytes", "d2h_bytes", "replays", "capture_errors")


class WithAdam(Net):
    def __init__(self, **adam):
        super().__init__(0.001)
        self.body = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.2))
        self.adam = adam

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), **self.adam)


def with_lightning(precision="32-true", data=None, **adam):
    def train(monitored):
        net, monitor = WithAdam(**adam), lightning.GPUMonitor(metrics="all")
        runner = trainer([monitor] * monitored, 2, precision=precision, limit_val_batches=2)
        runner.fit(net, loader(10, 0.003, **data or {}), loader(2))
        return net, monitor.report

    return train


def by_hand(make_step):
    def train(monitored):
        job = Job(0.001)
        step, monitor = make_step(job), GPUMonitor(*job.parts)
        if monitored:
            with monitor:
                for batch in monitor.epoch(loader(20, 0.003)):
                    step(batch)
        else:
            for batch in loader(20, 0.003):
                step(batch)
        return job.model, monitor.report

    return train


def on_a_side_stream(job):
    stream = torch.cuda.Stream()

    def step(batch):
        with torch.cuda.stream(stream):
            job.step(batch)
        torch.cuda.current_stream().wait_stream(stream)

    return step


def as_one_graph(job):
    """torch's recipe: capture forward, backward and optimizer, and then only replay."""
    static, graph = torch.ones(8, 16, device="cuda"), torch.cuda.CUDAGraph()
    on_a_side_stream(job)(static)
    with torch.cuda.graph(graph):
        job.step(static)
    return lambda batch: (static.copy_(batch), graph.replay())


def graphing_a_layer_in_each_step(job):
    def step(batch):
        job.step(batch)
        torch.cuda.make_graphed_callables(nn.Linear(4, 4).cuda(), (torch.ones(2, 4).cuda(),))

    return step


FITS = {
    "float32": with_lightning(),
    "float16 with a scaler": with_lightning("16-mixed"),
    "float16, fused": with_lightning("16-mixed", fused=True),
    "bfloat16": with_lightning("bf16-mixed", foreach=False),
    "pinned, with workers": with_lightning(data={"pin_memory": True, "num_workers": 1}),
    "a side stream": by_hand(on_a_side_stream),
    "one graph": by_hand(as_one_graph),
    "graphed callables": by_hand(graphing_a_layer_in_each_step),
}


@pytest.mark.parametrize("train", FITS.values(), ids=FITS)
def test_the_same_weights_kernels_copies_and_waits(stand_in, train):
    def outcome(monitored):
        pl.seed_everything(0, verbose=False)
        before = stand_in.stats()
        model, report = train(monitored)
        after = stand_in.stats()
        assert not monitored or whole(report).verdict.ran_on == "gpu"
        weights = {name: value.tolist() for name, value in model.state_dict().items()}
        counts = {key: after[key] - before[key] for key in COUNTERS}
        # Lightning and a capture empty the cache, and each block that earlier fits left is a wait.
        counts["syncs"] -= after["frees"] - before["frees"]
        return weights, counts

    outcome(False)  # libraries set themselves up
    assert outcome(True) == outcome(False)


@pytest.mark.usefixtures("stand_in")
def test_a_fit_on_the_second_card_opens_no_context_on_the_first(tmp_path):
    source = """
        import gc, time
        import torch
        from tools import simcuda
        from utilcallbacks.torch import GPUMonitor

        model = torch.nn.Linear(16, 1).to("cuda:1")
        with GPUMonitor(model) as monitor:
            for batch in monitor.epoch(torch.ones(40, 8, 16)):
                model(batch.to("cuda:1")).sum().backward()
                time.sleep(0.02)
            gc.collect()
        report = monitor.report
        print(simcuda.contexts(), torch.cuda.current_device(), report.run.steady.queue_seen)
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "[1] 0 True\n", done.stderr
    assert "training on cuda:1" in done.stderr and "monitor-degraded" not in done.stderr
