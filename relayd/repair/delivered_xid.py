"""Recording which transactions have been delivered, for a `recover` that has no slot to ask.

Every few seconds the job samples the oldest running transaction id and the end of the log. Once the slot is confirmed
past that LSN, every earlier transaction is delivered. A late write only makes `recover` send more, never less.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from relayd.core.ack_tracker import AckTracker
from relayd.postgres.mapping_versions import Horizon, horizon, note_delivered
from relayd.postgres.schema import SlotState
from relayd.relay.job import Job
from relayd.relay.library_errors import SERVER_ERRORS
from relayd.relay.state import RelayState
from relayd.relay.tasks import Task, Worker, sleep

INTERVAL = 3.0


@dataclass
class DeliveredXidJob(Job):
    _state: RelayState
    _slot_state: SlotState
    _tracker: AckTracker

    def __post_init__(self) -> None:
        self._worker = Worker("delivered xid", self._state.wakeup)

    def run(self) -> Task[None]:
        tracker, sample = self._tracker, None
        # Only events cause a write. So a quiet outbox has no heartbeat, and a stored id shows that there were events.
        sampled = None if self._slot_state.delivered_xid else (0, 0, "")
        while True:
            yield from sleep(INTERVAL)
            sent = tracker.checkpoint.commit_lsn, tracker.checkpoint.events, tracker.checkpoint.progress
            passed = sample if sample and tracker.confirmed_lsn >= sample.lsn else None
            if passed or (sample is None and sent != sampled):
                with suppress(*SERVER_ERRORS):  # the monitor reports those
                    new = yield from self._worker.run(partial(self._write_and_sample, passed))
                    sample, sampled = new if sent != sampled else None, sent

    def _write_and_sample(self, passed: Horizon | None) -> Horizon:
        with self._state.connect() as conn:
            if passed:
                note_delivered(conn, self._slot_state.slot, self._slot_state.epoch, passed.xid)
            return horizon(conn)

    def close(self) -> None:
        self._worker.close()
