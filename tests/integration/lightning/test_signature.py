"""The options are explicit keywords, so that `help()`, editors and LightningCLI show them."""

import dataclasses
import inspect
import json

import pytest
from lightning.pytorch.cli import LightningCLI

from tests.integration.kit_lightning import QUIET, Net
from utilcallbacks import lightning, torch
from utilcallbacks.monitor.options import Options

pytestmark = pytest.mark.simulated  # they use no GPU

DEFAULTS = dataclasses.asdict(Options())
each_monitor = pytest.mark.parametrize(
    "monitor", [lightning.GPUMonitor, torch.GPUMonitor], ids=["lightning", "torch"]
)


@each_monitor
def test_the_signature_has_every_option_with_its_default(monitor):
    parameters = inspect.signature(monitor).parameters.values()
    expected = DEFAULTS | ({"log": None} if monitor is torch.GPUMonitor else {})
    assert {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY} == expected
    assert not [p for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


@each_monitor
def test_the_docstring_describes_every_option(monitor):
    assert [name for name in DEFAULTS if f" {name}: " not in monitor.__doc__] == []


@each_monitor
def test_a_misspelt_option_names_the_right_one(monitor):
    arguments = [Net()] if monitor is torch.GPUMonitor else []
    with pytest.raises(TypeError, match="Did you mean 'output_dir'"):
        monitor(*arguments, outputdir="runs")


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.parametrize(
    ("ignore", "expected"),
    [("throttled", ("throttled",)), (["throttled", "cpu-op"], ("throttled", "cpu-op"))],
)
def test_lightning_cli_builds_the_callback_from_a_config(tmp_path, ignore, expected):
    options = {"output_dir": str(tmp_path), "ignore": ignore, "stall_timeout": 60}
    callback = {"class_path": "utilcallbacks.lightning.GPUMonitor", "init_args": options}
    config = tmp_path / "config.json"
    trainer = QUIET | {"accelerator": "cpu", "callbacks": [callback]}
    config.write_text(json.dumps({"trainer": trainer}))
    cli = LightningCLI(Net, args=[f"--config={config}"], run=False, seed_everything_default=False)
    (monitor,) = (one for one in cli.trainer.callbacks if isinstance(one, lightning.GPUMonitor))
    assert monitor._options == Options(output_dir=tmp_path, ignore=expected, stall_timeout=60)
