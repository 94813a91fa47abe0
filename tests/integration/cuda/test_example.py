"""The README's example, unmodified, on torch's CUDA build."""

import os
import re
import subprocess
import sys

from tests.integration.kit import ROOT


def test_it_trains_on_cuda_with_the_monitor_on():
    done = subprocess.run(
        [sys.executable, "examples/digits_lightning.py"],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "0"},  # with two cards Lightning starts NCCL
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    log = done.stdout
    assert done.returncode == 0, log
    assert "GPU available: True (cuda), used: True" in log
    assert "utilcallbacks: training on cuda:0 (" in log
    assert re.findall(r"utilcallbacks: epoch (\d) \| GPU \d+%", log) == ["0", "1", "2"]
    assert "verdict: ran on the GPU (100% of weights and 100% of ops there)" in log
    assert "monitor-degraded" not in log
    assert float(re.search(r"validation accuracy: ([\d.]+)%", log)[1]) > 90
