"""The limits on confirming that the interleavings do not model."""

from relayd.core.ack_tracker import AckTracker
from relayd.core.checkpoint import Checkpoint
from tests.core.frames import Report


def pass_through(tracker, lsn, store_lsn=0):
    batch = tracker.new_batch()
    batch.lsn = lsn
    tracker.add(batch)
    tracker.collect()
    tracker.start_commit()
    tracker.finish_commit(store_lsn)
    tracker.note_checkpoint(Checkpoint(1, lsn))


def test_the_slot_waits_for_the_catalog_to_be_seen_and_never_goes_back():
    tracker = AckTracker(10, Checkpoint(1, 10))
    pass_through(tracker, 50)
    assert [tracker.confirm(validated, 999) for validated in (0, 30, 20, 70)] == [10, 30, 30, 50]


def test_the_slot_stays_before_a_dead_letter_until_the_standbys_have_it():
    tracker = AckTracker(10, Checkpoint(1, 10))
    pass_through(tracker, 20)
    pass_through(tracker, 30, store_lsn=100)
    pass_through(tracker, 110, store_lsn=200)
    pass_through(tracker, 300)
    assert [tracker.confirm(999, standby) for standby in (99, 100, 199, 200)] == [20, 30, 30, 300]


def test_the_slot_stays_before_the_dead_letters_of_an_earlier_session_until_the_standbys_have_them():
    tracker = AckTracker(10, Checkpoint(1, 40), store_lsn=100)
    pass_through(tracker, 300)
    assert [tracker.confirm(999, standby) for standby in (99, 100)] == [10, 300]


def test_the_slot_never_passes_the_checkpoint():
    tracker = AckTracker(10, Checkpoint(1, 10))
    pass_through(tracker, 50)
    tracker.note_checkpoint(Checkpoint(1, 30))
    assert tracker.confirm(999, 999) == 30


def test_success_without_an_offset_is_a_failure():
    tracker = AckTracker(10, Checkpoint(1, 10))
    batch = tracker.new_batch()
    batch.topics, batch.lsn = ["a"], 20
    tracker.add(batch)
    batch.on_delivery(None, Report("a", None))
    tracker.collect()
    assert tracker.acked is None
    assert tracker.failures == [("a", None)]
