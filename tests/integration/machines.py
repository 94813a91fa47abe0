"""Stands a fit on another kind of machine, and checks a `gpu-not-used` finding.

The simulated NVML gives the driver and the cards. Only the system's own files are staged.
"""

from functools import partial

from utilcallbacks.hardware import machine, sampler

NO_LIBRARY, NOT_LOADED, MISMATCH = 12, 9, 18
_VENDORS = {"NVIDIA": "0x10de", "AMD": "0x1002", "Intel": "0x8086"}


def stage(monkeypatch, root, container=False, bus=()):
    """A Linux machine whose files are under `root`, with a GPU of each maker in `bus`."""
    for name in (*machine.VARIABLES, "KUBERNETES_SERVICE_HOST", "container", "ENROOT_PID"):
        if name != "KERAS_TORCH_DEVICE":
            monkeypatch.delenv(name, raising=False)
    devices = [("0x060000", _VENDORS["Intel"]), *(("0x030200", _VENDORS[maker]) for maker in bus)]
    for index, (kind, vendor) in enumerate(devices):
        folder = root / f"sys/bus/pci/devices/0000:0{index}:00.0"
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in (("class", kind), ("vendor", vendor), ("mem_info_vram_total", 16 << 30)):
            (folder / name).write_text(str(value))
    if container:
        (root / ".dockerenv").touch()
    monkeypatch.setattr(sampler, "survey", partial(machine.survey, root=root))


def assert_not_used(report, cause, says=(), never=()):
    """`report` is a dict. Its only finding has this cause, and these words but not those."""
    findings = report["findings"]
    assert [(f["code"], f["cause"]) for f in findings] == [("gpu-not-used", cause)], findings
    assert findings[0]["severity"] == ("info" if cause == "no-gpu" else "warning")
    assert report["verdict"]["ran_on"] == "cpu"
    text = f"{findings[0]['message']} {findings[0]['advice']}".lower()
    assert [word for word in says if word.lower() not in text] == [], text
    assert [word for word in never if word.lower() in text] == [], text
