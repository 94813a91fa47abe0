"""The contributing page's examples work when they are pasted into a copy of the package."""

import re
import shutil
from pathlib import Path

from tests.integration.kit import run_script

ROOT = Path(__file__).parents[1]
FILES = ("rules/tiny_batch.py", "integrations/toy/framework.py", "integrations/toy/callback.py")
TRAIN = """
    import torch
    from utilcallbacks.integrations.toy.callback import GPUMonitor

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(torch.ones(5, 2), batch_size=1)
    monitor, logs = GPUMonitor(ignore="gpu-not-used"), {}
    monitor.on_fit_start(model, optimizer, loader)
    monitor.on_epoch_start(0)
    for batch in loader:
        monitor.on_step_start(batch)
        model(batch).sum().backward()
        optimizer.step()
        monitor.on_step_end(batch)
    monitor.on_epoch_end(logs)
    monitor.on_fit_end()
    report = monitor.report
    codes = [finding.code for finding in report.findings]
    print(report.run.framework.packages, report.outcome, logs["gpu/weights_on_gpu_pct"], codes)
"""


def test_its_framework_trains_and_its_finding_is_logged(tmp_path):
    package = shutil.copytree(ROOT / "utilcallbacks", tmp_path / "utilcallbacks")
    (package / "integrations/toy").mkdir()
    (package / "integrations/toy/__init__.py").touch()
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    for name, code in zip(FILES, re.findall(r"```python\n(.*?)```", page, re.S), strict=True):
        (package / name).write_text(code, encoding="utf-8")
    done = run_script(tmp_path, TRAIN)  # the script lies beside the copy, and so imports that
    assert done.stdout == "('toy',) finished 0.0 ['tiny-batch']\n", done.stderr
    assert done.stderr.count("WARNING [tiny-batch] Each batch has one sample.") == 1
