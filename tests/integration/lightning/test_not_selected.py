"""torch can use the GPU. Whether the fit does is up to the Trainer, or to the loop."""

import lightning.pytorch as pl
import pytest
import torch

from tests.integration.forks import run_forked
from tests.integration.kit import whole
from tests.integration.kit_lightning import QUIET, Net, loader
from tests.integration.machines import assert_not_used
from tools.device import DEVICE
from utilcallbacks.lightning import GPUMonitor
from utilcallbacks.torch import GPUMonitor as LoopMonitor


def test_a_trainer_set_to_the_cpu_undoes_a_move_by_hand(caplog):
    monitor = GPUMonitor()
    net = Net(0).to(DEVICE)
    options = QUIET | {"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": 0}
    pl.Trainer(callbacks=[monitor], **options).fit(net, loader(5))
    says, never = ["Trainer(accelerator="], [".to(", ".cuda(", "move"]
    assert_not_used(whole(monitor.report).to_dict(), "not-selected", says, never)
    assert "WARNING [gpu-not-used]" in caplog.text


@pytest.mark.usefixtures("virtual_time")
def test_the_warning_comes_before_the_first_step(caplog):
    logged = []
    net = Net(0, after=lambda *_: logged.append(caplog.text))
    options = QUIET | {"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": 0}
    pl.Trainer(callbacks=[GPUMonitor()], **options).fit(net, loader(2))
    assert "WARNING [gpu-not-used]" in logged[0]


def test_a_loop_that_never_moves_the_model():
    net = torch.nn.Linear(16, 1)
    with LoopMonitor(net) as monitor:
        for batch in monitor.epoch(loader(5)):
            net(batch).sum().backward()
    assert_not_used(whole(monitor.report).to_dict(), "not-selected", [".to("], ["Trainer"])


@pytest.mark.simulated
def test_a_cpu_only_jax_in_the_process_is_not_judged(tmp_path):
    done = run_forked(
        tmp_path,
        """
        import importlib.util, sys
        if not importlib.util.find_spec("jax"):
            sys.exit(3)
        import jax.numpy as jnp
        from tests.integration.kit import untimed
        from tests.integration.kit_lightning import fit

        assert jnp.ones(2).device.platform == "cpu"
        report = fit()
        assert report.verdict.ran_on == "gpu" and not untimed(report), report
        """,
    )
    if done.returncode == 3:
        pytest.skip("JAX is not installed")
    assert done.returncode == 0, done.stderr
