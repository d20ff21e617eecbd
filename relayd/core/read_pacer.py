"""When to read the stream.

The walsender makes one `send` for each frame. A reader that is always ready more than halves its speed, since
each send then runs the whole TCP path; with the socket left alone for some milliseconds, the walsender only
appends to its buffer. Left so long that the buffer fills, it stops. So while the stream is behind, empty the
socket in one burst, and come back when enough has piled up again. While it is caught up, read at once.
"""

from operator import sub

from relayd.core.pgoutput import KEEPALIVE, send_time

BEHIND = 50_000  # microseconds from a commit to its sending, both by the server's clock
BURST = 2 << 20  # half of what Linux lets a sender buffer by default
SHORTEST, LONGEST = 0.001, 0.06


class ReadPacer:
    def __init__(self) -> None:
        self.behind = False
        self._period = 0.004
        self._read_before = self._read_at = 0.0
        self._cut_short = False
        self._sent_before = self._last_sent = 0  # send times that end the last burst, and this one so far
        self._log_ended = False
        self._size = self._longest_gap = 0  # of this burst: bytes, and microseconds between sends

    def begin_burst(self, now: float) -> None:
        self._read_before, self._sent_before = self._read_at, self._last_sent
        self._read_at, self._size, self._longest_gap = now, 0, 0

    def took(self, frames: list[bytes], size: int) -> None:
        before, self._last_sent = self._last_sent, send_time(frames[-1])
        self._log_ended = frames[-1][0] == KEEPALIVE  # the walsender sends one before it waits for more
        self._size += size
        if self.behind:
            times = [before, *map(send_time, frames[::256]), self._last_sent]
            self._longest_gap = max(self._longest_gap, *map(sub, times[1:], times))

    def end_burst(self, commit_time: int) -> None:
        """The burst has been read. `commit_time` is that of its newest transaction."""
        span = (self._last_sent - self._sent_before) / 1e6
        # What the walsender's own buffer held may arrive just after the socket was emptied.
        self._cut_short = span < (self._read_at - self._read_before) / 2
        if self.behind and self._size:
            # The walsender waited either for room in its buffer or for commits. Both call for coming back sooner.
            sender_waited = self._longest_gap > self._period * 0.7e6
            # By the sender's rate: a burst is also large when the one before took long, which no pause can fix.
            too_much = self._size * self._period > BURST * span
            factor = 0.8 if sender_waited or too_much else 1.2
            self._period = min(max(self._period * factor, SHORTEST), LONGEST)
        self.behind = self._size > 0 and self._last_sent - commit_time > BEHIND and not self._log_ended

    def pause(self, now: float) -> float:
        """How much longer to leave the socket alone."""
        return max(self._read_at + self._period - now, 0) if self.behind and not self._cut_short else 0
