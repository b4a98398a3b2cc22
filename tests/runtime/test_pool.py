import itertools
import sys

import pytest

from loopgrad.runtime import pool


def lend_and_return(lender, interrupt_at):
    """Uses the pool, with Ctrl-C at the given call or return inside it. Tells whether that point came."""
    events = itertools.count()
    interrupted = []

    def interrupt(frame, event, function):
        # Python handles a signal when a function starts, and after a call of C. From 3.14 the hook also sees
        # a with statement enter its lock, a moment that only the interpreter can make safe.
        if getattr(function, "__name__", "") == "__enter__":
            return
        in_pool = frame.f_code.co_filename == pool.__file__
        if in_pool and event in ("call", "c_return") and next(events) == interrupt_at:
            interrupted.append(True)
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        for blocks in (1, 1, 2, 2):  # A new block, a reused one, and one that evicts it.
            lender.lend(blocks * pool.SMALLEST)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return bool(interrupted)


@pytest.fixture
def callback_errors(monkeypatch):
    """The types of the exceptions that were raised in weak references' callbacks."""
    errors = set()
    monkeypatch.setattr(sys, "unraisablehook", lambda report: errors.add(report.exc_type))
    return errors


def test_ctrl_c_at_any_point_leaves_the_pool_usable(callback_errors):
    for point in itertools.count():
        lender = pool.Pool(limit=2 * pool.SMALLEST)
        if not lend_and_return(lender, point):
            break
        assert not lender._lock.locked(), point
        assert lender.idle_bytes == sum(len(block) for blocks in lender._idle.values() for block in blocks)
        first, second = lender.lend(pool.SMALLEST), lender.lend(pool.SMALLEST)
        assert first.ctypes.data != second.ctypes.data
    assert point > 20
    assert callback_errors == {KeyboardInterrupt}
