"""Lines of the user's code."""

import sys
import threading

from utilcallbacks.probes.engine import Tracer
from utilcallbacks.probes.sites import Sources, line_at
from utilcallbacks.probes.stacks import Stacks


def test_an_offset_gives_the_frames_line():
    def note():
        frame = sys._getframe(1)
        lines.append((line_at(frame.f_code, frame.f_lasti), frame.f_lineno))

    lines = []
    for _ in range(50):  # Python specializes the loop on its way
        note()
        slice(
            [note() for _ in "a"],
            note(),
        )
    assert len(set(lines)) == 3
    assert all(found == true for found, true in lines)


def test_a_sample_in_a_comprehension_names_the_function_around_it():
    sources = Sources()
    stacks = Stacks(threading.get_ident(), sources, Tracer())

    def look():
        frames = sys._getframe(1), sys._getframe(2)
        return stacks.place([(frame.f_code, frame.f_lasti) for frame in frames])

    def step():
        return next(look() for _ in "a"), sources.site_of(sys._getframe())

    (_, sites, _), traced = step()
    assert [site.function for site in (*sites, traced)] == ["step", "step"]
