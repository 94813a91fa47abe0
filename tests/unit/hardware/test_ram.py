"""Readings of the host's RAM, from real processes."""

import multiprocessing
import os
import sys

import pytest

from utilcallbacks.collectors.host_ram import RamCollector
from utilcallbacks.hardware import ram

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")

MIB = 1 << 20


def hold(pipe):
    kept = b"w" * (100 * MIB)
    pipe.send(len(kept))
    pipe.recv()


def test_a_workers_own_pages_count_and_those_it_shares_do_not():
    shared = b"s" * (200 * MIB)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    worker = context.Process(target=hold, args=(theirs,), daemon=True)
    collector = RamCollector({"train": 0})
    collector.sample()
    alone = collector.take().peak_bytes
    worker.start()
    try:
        ours.recv()
        collector.sample()
    finally:
        worker.kill()
        worker.join()
    assert 100 * MIB <= collector.take().peak_bytes - alone < len(shared)
    assert (ram.of_process(worker.pid), ram.shared_by(worker.pid)) == (None, None)


def test_mapped_libraries_are_resident_but_are_no_data():
    own = ram.of_process(os.getpid())
    assert 0 < own.data_bytes < own.resident_bytes


def test_a_containers_limit_bounds_what_is_available(tmp_path):
    folder = tmp_path / "sys/fs/cgroup"
    folder.mkdir(parents=True)
    (folder / "memory.max").write_text("1000\n")
    (folder / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    assert ram.available_bytes(tmp_path) == 600
