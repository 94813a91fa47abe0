"""The cores that a process may use, from files laid out as the kernel's are."""

import os

import pytest

from utilcallbacks.hardware.host import usable_cores

VERSION_1 = {
    "cpu,cpuacct/job/cpu.cfs_quota_us": "300000",
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 32),
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        ("5:memory:/job\n4:cpu,cpuacct:/job", VERSION_1, 3),
        ("4:cpu,cpuacct:/job", VERSION_1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1"}, 32),
    ],
)
def test_the_least_of_the_affinity_and_the_quotas(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
