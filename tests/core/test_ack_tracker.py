"""The limits on confirming that the interleavings do not model."""

from relayd.core.ack_tracker import Cursor
from relayd.core.checkpoint import Mark
from tests.core.test_interleavings import Report


def pass_through(cursor, lsn, store_lsn=0):
    batch = cursor.new_batch()
    batch.lsn = lsn
    cursor.add(batch)
    cursor.collect()
    cursor.start_settling()
    cursor.settle(store_lsn)
    cursor.checkpoint = Mark(1, lsn)


def test_the_slot_waits_for_the_catalog_to_be_seen_and_never_goes_back():
    cursor = Cursor(10, Mark(1, 10))
    pass_through(cursor, 50)
    assert [cursor.confirm(vetted, 999) for vetted in (0, 30, 20, 70)] == [10, 30, 30, 50]


def test_the_slot_stays_before_a_dead_letter_until_the_standbys_have_it():
    cursor = Cursor(10, Mark(1, 10))
    pass_through(cursor, 20)
    pass_through(cursor, 30, store_lsn=100)
    pass_through(cursor, 110, store_lsn=200)
    pass_through(cursor, 300)
    assert [cursor.confirm(999, standby) for standby in (99, 100, 199, 200)] == [20, 30, 30, 300]


def test_the_slot_stays_before_the_dead_letters_of_an_earlier_session_until_the_standbys_have_them():
    cursor = Cursor(10, Mark(1, 40), store_lsn=100)
    pass_through(cursor, 300)
    assert [cursor.confirm(999, standby) for standby in (99, 100)] == [10, 300]


def test_the_slot_never_passes_the_checkpoint():
    cursor = Cursor(10, Mark(1, 10))
    pass_through(cursor, 50)
    cursor.checkpoint = Mark(1, 30)
    assert cursor.confirm(999, 999) == 30


def test_success_without_an_offset_is_a_failure():
    cursor = Cursor(10, Mark(1, 10))
    batch = cursor.new_batch()
    batch.topics, batch.lsn = ["a"], 20
    cursor.add(batch)
    batch.on_delivery(None, Report("a", None))
    assert not cursor.collect()
    assert cursor.failures == [("a", None)]
