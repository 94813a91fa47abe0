"""The log and the report in a real Jupyter kernel."""

import os
import textwrap

import pytest

from tests.integration.kit import ROOT
from tests.marks import needs
from utilcallbacks.outputs.layout import WIDTH

pytestmark = [pytest.mark.simulated, needs("ipykernel", "6", "is not tested")]

SET_UP = """
import torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from tests.integration.kit_lightning import GPUMonitor, Net, fit

def on_cpu(net, loss):
    torch.fft.fft2(loss.detach().expand(64, 64).cpu()).abs().to(net.device)
"""
FIT = "fit(Net(0, on_cpu), callbacks=[{bar}()], enable_progress_bar=True, epochs=2)"


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """A function that runs a cell, and returns the messages of its output."""
    from jupyter_client.manager import KernelManager

    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(transport="ipc", ip=str(folder / "socket"))
    homes = {"IPYTHONDIR": str(folder), "PYTHONPATH": str(ROOT)}
    manager.start_kernel(cwd=folder, env=os.environ | homes)
    client = manager.blocking_client()

    def run(source):
        messages = []
        reply = client.execute_interactive(
            textwrap.dedent(source), timeout=120, output_hook=messages.append
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return [message["content"] for message in messages]

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        run(SET_UP)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_a_cell_shows_the_whole_log_each_time_that_it_is_run(run_cell, bar):
    for _ in range(2):
        outputs = run_cell(FIT.format(bar=bar))
        log = "".join(output["text"] for output in outputs if output.get("name") == "stderr")
        for part in ("training on", "WARNING [cpu-op] Cell In[1]:6", "epoch 1 |", "verdict: "):
            assert log.count(f"utilcallbacks: {part}") == 1, outputs
        ours = log[log.index("utilcallbacks: ") :]
        assert max(map(len, ours.split("\n"))) <= WIDTH
        (result,) = (
            output for output in outputs if "execution_count" in output and "data" in output
        )
        assert "fft2" in result["data"]["text/html"]
