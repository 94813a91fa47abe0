"""Lines of the user's code."""

import sys

from utilcallbacks.probes.sites import line_at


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
