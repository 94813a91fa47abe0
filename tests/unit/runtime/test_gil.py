"""The switch interval is short only while a thread is in a hurry."""

import multiprocessing
import sys

import pytest

from utilcallbacks.runtime import gil


@pytest.fixture(autouse=True)
def usual():
    before = sys.getswitchinterval()
    sys.setswitchinterval(0.003)
    yield sys.getswitchinterval()
    sys.setswitchinterval(before + 1e-9)


def test_it_is_restored_when_the_last_hurry_ends(usual):
    for who in ("one", "one", "other"):
        gil.hurry(who)
    gil.relax("one")
    gil.relax("a third")
    assert sys.getswitchinterval() < 1e-5
    gil.relax("other")
    assert sys.getswitchinterval() == usual


def test_what_the_user_sets_meanwhile_stays():
    gil.hurry("one")
    sys.setswitchinterval(0.5)
    gil.relax("one")
    assert sys.getswitchinterval() == pytest.approx(0.5)


def test_a_user_who_puts_our_value_back_gets_their_own_again(usual):
    gil.hurry("one")
    saved = sys.getswitchinterval()
    gil.relax("one")
    sys.setswitchinterval(saved + 1e-9)
    gil.hurry("one")
    gil.relax("one")
    assert sys.getswitchinterval() == usual


def test_a_forked_child_is_in_no_hurry(usual):
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(sys.getswitchinterval() != usual)
    )
    gil.hurry("one")
    child.start()
    gil.relax("one")
    child.join()
    assert child.exitcode == 0
