"""The pause between reads, against a walsender that is simulated on a clock of the test's own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relayd.core.read_pacer import BURST, ReadPacer
from tests.core.frames import insert, keepalive

LONG_AGO = -(10**9)


def gulp(pacer, since, until, size, commit_time=LONG_AGO, last=None):
    """Frames sent evenly between two times, in seconds."""
    pacer.begin_burst(until)
    for step in range(1, 21):
        pacer.took([insert(sent=round((since + (until - since) * step / 20) * 1e6))], size // 20)
    if last:
        pacer.took([last], len(last))
    pacer.end_burst(commit_time)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(bytes_per_second=st.integers(50 << 20, 1000 << 20), seconds_a_gulp=st.floats(0, 0.05))
def test_the_pause_lets_about_one_gulp_pile_up_however_long_the_relay_takes(bytes_per_second, seconds_a_gulp):
    pacer, before, now = ReadPacer(), 1.0, 1.001
    for _ in range(60):
        gulp(pacer, before, now, round((now - before) * bytes_per_second))
        period = pacer.pause(now)
        before, now = now, now + max(period, seconds_a_gulp if period > seconds_a_gulp / 10 else 0)
    assert BURST * 0.75 < period * bytes_per_second < BURST * 1.25


def test_a_sender_that_had_to_wait_is_read_sooner():
    pacer = ReadPacer()
    gulp(pacer, 1, 1.004, 100_000)
    first = pacer.pause(1.004)
    gulp(pacer, 1.008, 1.0081, 100_000)
    assert 0 < pacer.pause(1.0081) < first


def test_the_rest_of_a_gulp_that_was_cut_short_is_read_at_once():
    pacer = ReadPacer()
    gulp(pacer, 1, 1.004, 100_000)
    pacer.begin_burst(1.02)
    pacer.took([insert(sent=1_005_000)], 100_000)
    pacer.end_burst(LONG_AGO)
    assert pacer.behind
    assert pacer.pause(1.02) == 0


@pytest.mark.parametrize("sign", [{"commit_time": 2_000_000}, {"last": keepalive(1)}])
def test_a_stream_that_has_caught_up_is_read_at_once(sign):
    pacer = ReadPacer()
    gulp(pacer, 1, 1.5, 100_000)
    assert pacer.pause(1.5) > 0
    gulp(pacer, 1.5, 2, 100_000, **sign)
    assert not pacer.behind
    assert pacer.pause(2) == 0
