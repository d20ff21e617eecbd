"""Noting how far delivery has got, for a `recover` that has no slot to ask."""

from contextlib import closing, suppress
from functools import partial

import psycopg

from relayd.core.ack_tracker import AckTracker
from relayd.errors import Fault
from relayd.postgres import mapping_versions
from relayd.postgres.schema import SlotState
from relayd.relay.state import RelayState
from relayd.relay.tasks import Task, Worker, sleep

INTERVAL = 3.0


class DeliveredXidJob:
    """Nothing waits for it. A note that is late only makes `recover` send more, never less."""

    busy = pauses_stream = False

    def __init__(self, state: RelayState, slot_state: SlotState, tracker: AckTracker) -> None:
        self._state = state
        self._slot_state = slot_state
        self._tracker = tracker
        self._worker = Worker("notes", state.wakeup)

    def run(self) -> Task[None]:
        tracker = self._tracker
        # Nothing is noted until something has been sent, so a note also shows that there have been events.
        seen, sample = None if self._slot_state.delivered_xid else (0, 0, ""), None
        while True:
            yield from sleep(INTERVAL)
            sent = tracker.checkpoint.commit_lsn, tracker.checkpoint.events, tracker.checkpoint.progress
            passed = sample if sample and tracker.confirmed_lsn >= sample.lsn else None
            if passed or (sample is None and sent != seen):
                with suppress(psycopg.Error, Fault):  # the monitor reports those
                    new = yield from self._worker.run(partial(self._note, passed))
                    sample, seen = new if sent != seen else None, sent

    def _note(self, passed: mapping_versions.Horizon | None) -> mapping_versions.Horizon:
        with closing(self._state.connect(self._state.settings.postgres.sender_timeout)) as conn:
            if passed:
                mapping_versions.note_delivered(
                    conn, self._slot_state.slot, self._slot_state.epoch, passed.xid
                )
            return mapping_versions.horizon(conn)

    def close(self) -> None:
        self._worker.close()
