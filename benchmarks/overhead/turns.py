"""Two fits that take turns on one core, so that the machine's changes of speed fall on both alike.

Each has a process of its own, as a monitor's threads must hold up no fit but its own. They are
forked, to have one memory layout, so the caller must not have started a device. In a job of
several ranks, each rank takes turns with its twin, on a core of their own.
"""

import contextlib
import gc
import multiprocessing
import os
import socket
import statistics
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from time import perf_counter
from typing import NamedTuple

import psutil
import torch

FORK = multiprocessing.get_context("fork")
_FIRST_STEPS = 10  # which hold the fit's start, and the first traced step


class Schedule(NamedTuple):
    """How the two fits of a pair share the machine.

    The monitor sees the wait for a turn as part of a step. So a turn is one step, which keeps them
    all equally long, or takes well under the 10 ms at which it would trace that step as a slow one.
    """

    seconds: float  # for which the two train, together
    steps_a_turn: int = 1
    ranks: int = 1


class Turn(NamedTuple):
    """Some steps of a fit, between two waits for the other."""

    began_s: float  # into the fit, with the other's turns, as a monitor counts it
    seconds: float


class Timing(NamedTuple):
    """What was measured of one fit. Its first turn has its start, and its last turn its end."""

    turns: list[Turn]
    steps_a_turn: int
    threads_cpu_s: float  # of the monitor's threads

    @property
    def seconds(self) -> float:
        return sum(turn.seconds for turn in self.turns)

    def first_turn_after(self, seconds: float) -> int:
        """The number of the first turn that began so far into the fit."""
        return next(number for number, turn in enumerate(self.turns) if turn.began_s >= seconds)

    def step_s(self, first_turn: int = 0) -> float:
        """The mean time of a step from that turn on, and after the fit's first steps."""
        first_turn = max(first_turn, _FIRST_STEPS // self.steps_a_turn)
        turns = self.turns[first_turn:-1]
        return statistics.fmean(turn.seconds for turn in turns) / self.steps_a_turn


class _Shared:
    """What the processes of a pair share. Side 0 has the first turn."""

    def __init__(self, ranks: int) -> None:
        self.batons = [[FORK.Pipe(duplex=False) for _ in range(ranks)] for _ in range(2)]
        self.barrier = FORK.Barrier(2 * ranks)
        self.last_turn = FORK.RawValue("q", 0)
        for _ in range(ranks):
            self.pass_to(0)

    def pass_to(self, side: int) -> None:
        """Tell each rank of `side` that one of the other side's has ended its turn."""
        for _, sender in self.batons[side]:
            sender.send(None)


class Turns:
    """One process's part in a pair. Each `with` times a fit, less the other side's turns."""

    def __init__(self, schedule: Schedule, shared: _Shared, side: int, rank: int) -> None:
        self.timings: list[Timing] = []
        self._schedule = schedule
        self._shared = shared
        self._side = side
        self._keeps_time = side == rank == 0
        # Under a frame of torch's, a monitor does not take the wait for host code.
        self._receive = torch.no_grad()(shared.batons[side][rank][0].recv)
        cores = sorted(os.sched_getaffinity(0))
        self._own_core = [cores[rank % len(cores)]]
        self._spare_cores = cores[schedule.ranks :] or cores
        self._turn_number = 0  # over all fits

    def __enter__(self) -> None:
        self._turns: list[Turn] = []
        self._steps = 0
        self._threads_cpu_s = 0.0
        gc.collect()  # the first one after a fork copies the heap, which can take seconds
        os.sched_setaffinity(0, self._spare_cores)  # for the threads that the fit starts
        self._shared.barrier.wait()
        self._begin_turn()
        self._fit_began = self._turn_began

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            return
        self._end_turn()
        self.timings.append(Timing(self._turns, self._schedule.steps_a_turn, self._threads_cpu_s))
        self._shared.barrier.wait()  # or what follows would run in the other side's last turn

    def step_done(self, wait_for_gpu: Callable[[], object] | None = None) -> bool:
        """Count a step, and give way if it ends a turn. Return whether the fit should stop."""
        self._steps += 1
        if self._steps % self._schedule.steps_a_turn:
            return False
        if wait_for_gpu:  # it must not work on in the other side's turn
            wait_for_gpu()
        self._turn_number += 1
        last_turn = self._shared.last_turn
        is_last = self._turn_number == last_turn.value
        time_is_up = perf_counter() - self._fit_began >= self._schedule.seconds
        if self._keeps_time and time_is_up and self._steps > _FIRST_STEPS and not is_last:
            last_turn.value = self._turn_number + 1  # another rank may be past this one
        self._end_turn(count_threads=is_last)
        os.sched_setaffinity(0, self._own_core)
        self._begin_turn()
        return is_last

    def _begin_turn(self) -> None:
        for _ in range(self._schedule.ranks):
            self._receive()
        self._turn_began = perf_counter()

    def _end_turn(self, count_threads: bool = False) -> None:
        seconds = perf_counter() - self._turn_began
        self._turns.append(Turn(self._turn_began - self._fit_began, seconds))
        if count_threads:
            self._threads_cpu_s = _monitor_threads_cpu_s()
        self._shared.pass_to(1 - self._side)


Side = Callable[[Turns], None]


def run_pair(sides: Sequence[Side], schedule: Schedule) -> list[list[Timing]]:
    """Run two sides in turns, and return the timings of each one's fits, as its rank 0 saw them."""
    shared = _Shared(schedule.ranks)
    ports = _two_free_ports() if schedule.ranks > 1 else None

    def run(side: int, rank: int, result: Connection) -> None:
        if ports:
            _join_job(rank, schedule.ranks, ports[side])
        turns = Turns(schedule, shared, side, rank)
        sides[side](turns)
        result.send(turns.timings)

    processes = []
    pending = {}
    timings = {}
    try:
        for side in range(2):
            for rank in range(schedule.ranks):
                result, sender = FORK.Pipe(duplex=False)
                process = FORK.Process(target=run, args=(side, rank, sender))
                process.start()
                sender.close()
                processes.append(process)
                pending[result] = side, rank
        while pending:
            result = wait(list(pending))[0]  # a fit that fails closes its pipe, and `recv` raises
            timings[pending.pop(result)] = result.recv()
        return [timings[0, 0], timings[1, 0]]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _monitor_threads_cpu_s() -> float:
    ours = {one.native_id for one in threading.enumerate() if one.name.startswith("utilcallbacks")}
    threads = psutil.Process().threads()
    return sum(one.user_time + one.system_time for one in threads if one.id in ours)


def _two_free_ports() -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        return [probe.getsockname()[1] for probe in probes]


def _join_job(rank: int, ranks: int, port: int) -> None:
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
