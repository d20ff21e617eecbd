"""Sending rows that are read from a table. The job that does so pauses the stream.

The job's progress is part of the checkpoint. So it is committed with the records under exactly-once, and stored
with any dead letters, and after a crash the job carries on from there.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from msgspec.structs import replace

from relayd.core.ack_tracker import Batch
from relayd.relay.job import Traffic
from relayd.relay.sender import Sender
from relayd.relay.tasks import T, Task, Wakeup, Worker
from relayd.telemetry.throttle import Throttle

SAVE_INTERVAL = 1.0  # with at-least-once, a crash repeats what was sent since progress was last saved


class TableSender:
    def __init__(self, sender: Sender, traffic: Traffic, wakeup: Wakeup) -> None:
        self.worker = Worker("rows", wakeup)
        self._sender = sender
        self._traffic = traffic
        self._saving = Throttle(SAVE_INTERVAL)
        self._pages: Generator[Any, None, None] | None = None

    def saved_progress(self) -> Task[str]:
        yield from self._sender.flush()
        return self._sender.checkpoint.progress

    def read(self, pages: Generator[T, None, None]) -> Task[T | None]:
        """The next page, or None at the end."""
        self._pages = pages
        return self.worker.run(lambda: next(pages, None))

    def send(
        self, rows: Sequence[T], send_row: Callable[[Batch, T], None], advance: Callable[[Sequence[T]], str]
    ) -> Task[bool]:
        """`advance` is given each run of rows that went into a batch, and returns the progress after them.

        Returns whether the progress was saved.
        """

        def fill(batch: Batch) -> None:
            nonlocal rows
            done = 0
            try:
                for row in rows:
                    send_row(batch, row)
                    done += 1
            finally:
                if done:
                    batch.checkpoint = replace(self._sender.checkpoint, progress=advance(rows[:done]))
                rows = rows[done:]

        yield from self._sender.submit(self._traffic, fill)
        if due := self._saving.due():
            yield from self._sender.save_checkpoint()
        return due

    def close(self) -> None:
        self.worker.close(self._pages.close if self._pages else None)
