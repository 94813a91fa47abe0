"""Patches pass for what they replace, are undone, and are gone in a forked child."""

import copy
import inspect
import logging
import os
import pickle
import threading
import types

import pytest

from tests.integration.kit import in_a_fork, ours_on
from utilcallbacks.outputs.console import LOGGER, Console
from utilcallbacks.runtime.patches import Patches


class Owner:
    def method(self, first, *, second=2):
        """What it does."""
        return self, first, second

    @staticmethod
    def static(first):
        return first

    @classmethod
    def of_class(cls, first):
        return cls, first


@pytest.fixture
def owner():
    owner = Owner()
    patches = Patches()
    for name in ("method", "static", "of_class") * 2:
        patches.wrap(owner, name, lambda original, /, *args, **kwargs: original(*args, **kwargs))
    yield owner
    patches.undo()


def test_it_has_the_originals_name_text_and_signature(owner):
    def described(method):
        return method.__name__, method.__module__, method.__doc__, inspect.signature(method)

    assert described(owner.method) == described(Owner().method)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_its_own_methods(owner, clone):
    other = clone(owner)
    assert not ours_on(other)
    assert (other.method(1), other.static(1), other.of_class(1)) == ((other, 1, 2), 1, (Owner, 1))


def test_a_forked_child_has_none_and_the_parent_keeps_its_own(owner):
    assert in_a_fork(lambda: list(vars(owner))) == []
    assert len(ours_on(owner)) == 3


@pytest.fixture
def patches():
    patches = Patches()
    yield patches
    patches.undo()


def test_an_assigned_method_binds_and_a_descriptor_comes_back_as_it_was(patches):
    before = dict(vars(Owner))
    patches.assign(Owner, "method", lambda self: self)
    patches.assign(Owner, "static", None)
    instance = Owner()
    assert instance.method() is instance
    patches.undo()
    assert vars(Owner) == before


def test_an_assignment_is_undone_in_a_forked_child_only(patches):
    cell = types.CellType("theirs")
    patches.assign(cell, "cell_contents", "ours")
    assert in_a_fork(lambda: cell.cell_contents) == "theirs"
    assert cell.cell_contents == "ours"


def test_what_someone_else_assigns_afterwards_stays(patches):
    settings = types.SimpleNamespace(level="first")
    patches.assign(settings, "level", "ours")
    settings.level = "later"
    patches.undo()
    assert settings.level == "later"


def test_callbacks_run_latest_first_and_not_again_in_a_later_fork(patches):
    calls = []
    patches.on_undo(lambda: calls.append("first"))
    patches.on_undo(lambda: calls.append("second"))
    patches.undo()
    patches.undo()
    assert in_a_fork(lambda: calls) == calls == ["second", "first"]


def test_an_interrupted_undo_is_finished_by_the_next(patches):
    hooks = ["first", "second"]
    interrupts = [KeyboardInterrupt()]

    def remove_second():
        if interrupts:
            raise interrupts.pop()
        hooks.remove("second")

    patches.on_undo(lambda: hooks.remove("first"))
    patches.on_undo(remove_second)
    with pytest.raises(KeyboardInterrupt):
        patches.undo()
    patches.undo()
    assert hooks == []


def test_a_fork_waits_for_a_line_that_another_thread_writes(monkeypatch):
    lock = threading.Lock()
    writing = threading.Event()
    forking = threading.Event()
    # The latest handler runs first, so this one comes before the console's, which waits.
    os.register_at_fork(before=forking.set)

    class Slow(logging.Handler):
        def emit(self, record):
            with lock:  # as tqdm's is held, which nothing frees in a child
                writing.set()
                forking.wait()

    monkeypatch.setattr(LOGGER, "handlers", [Slow()])
    thread = threading.Thread(target=Console().log, args=("a line",))
    thread.start()
    writing.wait()
    assert in_a_fork(lock.locked) is False
    thread.join()
