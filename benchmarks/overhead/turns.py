"""Two runs that take turns on one core, so that the machine's changes of speed fall on both alike.

Each has a process of its own, as a monitor's threads must hold up no run but its own. They are
forked, to have one memory layout, so the caller must not have started a device.
"""

import gc
import multiprocessing
import os
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from time import perf_counter
from typing import Any, TypeVar

import torch

from .pairs import round_count

_FORK = multiprocessing.get_context("fork")
_Result = TypeVar("_Result")


class Turns:
    """One run's side. Time counts inside `with`, except while the other run has its turn."""

    def __init__(self, inbox: Connection, outbox: Connection, ready: Any) -> None:
        self.seconds: list[float] = []
        self._outbox = outbox
        self._ready = ready
        self._began = 0.0
        # Under a frame of torch's, a monitor does not take the wait for host code.
        self._wait = torch.no_grad()(inbox.recv)
        self._cores = sorted(os.sched_getaffinity(0))

    def __enter__(self) -> None:
        gc.collect()  # the first one after a fork copies the heap, which can take seconds
        os.sched_setaffinity(0, self._cores[1:] or self._cores)  # for the threads that it starts
        self._ready.wait()
        self._begin()

    def __exit__(self, *error: object) -> None:
        self._end()

    def hand_over(self) -> None:
        """Wait while the other run has its turn. Call at the same points of both runs."""
        self._end()
        os.sched_setaffinity(0, self._cores[:1])
        self._begin()

    def _begin(self) -> None:
        self._wait()
        self._began = perf_counter()

    def _end(self) -> None:
        self.seconds.append(perf_counter() - self._began)
        self._outbox.send(None)


Run = Callable[[Turns], None]


def paired(
    base: Run, others: Mapping[str, Run], rounds: int, summarize: Callable[[list[float]], _Result]
) -> dict[str, tuple[list[_Result], list[_Result]]]:
    """For each of the others, a summary of the base's turns and of its own, in each round."""
    summaries: dict[str, tuple[list[_Result], list[_Result]]] = {name: ([], []) for name in others}
    for number in range(round_count(rounds)):
        order = -1 if number % 2 else 1  # who goes first
        for name, other in others.items():
            both = _run_pair([base, other][::order])[::order]
            for side, turns in zip(summaries[name], both, strict=True):
                side.append(summarize(turns))
    return summaries


def mean_step(steps_a_turn: int, turns: list[float]) -> float:
    """The mean seconds of a step, without the turns that start and end the fit."""
    return statistics.fmean(turns[1:-1]) / steps_a_turn


def in_own_process(function: Callable[[], _Result]) -> _Result:
    """Call `function` in a process of its own, where it may start a device."""
    with ProcessPoolExecutor(1, _FORK) as pool:
        return pool.submit(function).result()


def _run_pair(runs: list[Run]) -> list[list[float]]:
    """Run two runs in turns, and return the seconds of each one's turns."""
    batons = [_FORK.Pipe(duplex=False) for _ in runs]
    ready = _FORK.Barrier(2)

    def run_in_turns(index: int, result: Connection) -> None:
        turns = Turns(batons[index][0], batons[1 - index][1], ready)
        runs[index](turns)
        result.send(turns.seconds)

    batons[0][1].send(None)
    results = []
    processes = []
    try:
        for index in range(2):
            result, sender = _FORK.Pipe(duplex=False)
            process = _FORK.Process(target=run_in_turns, args=(index, sender))
            process.start()
            sender.close()
            processes.append(process)
            results.append(result)
        first: Any = wait(results)[0]  # a run that fails closes its pipe, and `recv` raises
        turns = first.recv()
        return [turns if result is first else result.recv() for result in results]
    finally:
        for process in processes:
            process.kill()
            process.join()
