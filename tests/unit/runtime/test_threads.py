"""Reading another thread's frames harms neither the process nor that thread's objects."""

import gc
import sys
import threading
import weakref

from tests.integration.kit import run_script
from utilcallbacks.runtime.threads import frames_of, is_on_stack, other_threads


def test_collections_in_the_middle_of_a_read_do_not_crash(tmp_path):
    script = """
        import gc, itertools, sys, threading
        from utilcallbacks.runtime.threads import frames_of

        gc.callbacks.append(lambda *_: sum(number for number in range(2000)))
        gc.set_threshold(20)
        sys.setswitchinterval(1e-5)
        main = threading.get_ident()
        depths = set()

        def descend(depth):
            return [descend(depth - 1) if depth else [[], []]]

        def watch():
            for reads in itertools.count():
                depths.add(len(frames_of(main, "f_code", "f_lasti")))
                if reads >= 5000 and len(depths) > 10:
                    break

        watcher = threading.Thread(target=watch)
        watcher.start()
        while watcher.is_alive():
            descend(40)
        assert gc.isenabled() and len(depths) > 10
    """
    ran = run_script(tmp_path, script, timeout=60)
    assert ran.returncode == 0, ran.stderr


def test_a_thread_that_has_ended_has_no_frames():
    assert frames_of(-1, "f_code") == []


def test_the_other_threads_locals_are_freed_at_once():
    class Batch:
        pass

    def look(thread):
        assert thread in other_threads()
        names.extend(code.co_name for code in frames_of(thread, "f_code"))

    def step():
        batch = Batch()
        assert is_on_stack(threading.get_ident(), sys._getframe())
        watcher = threading.Thread(target=look, args=(threading.get_ident(),))
        watcher.start()
        watcher.join()
        return weakref.ref(batch)

    names = []
    gc.disable()
    try:
        assert step()() is None
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert "step" in names
