"""Judging one key, and resuming a run of rows, over generated histories."""

from operator import itemgetter
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relayd.core.progress import Progress
from relayd.postgres.digests import Digests
from relayd.repair import external_sort
from relayd.repair.key_order import (
    CHOSEN,
    DAMAGE,
    MISSING,
    PRUNED,
    TOMBSTONE,
    UNDATED,
    Copy,
    Expected,
    KeyHistory,
    Surroundings,
)
from relayd.repair.pairing import Pairing

WHOLE = Surroundings(home=0, compacted=False, truncated=False, expired=lambda row: False)
seeded = settings(derandomize=True, deadline=None, max_examples=200)


def judge(ranks, topic, *, gone=(), flags=0, backfilled=(), recent=False, **around):
    """Event n is the n-th to commit, and has rank `ranks[n]`. The topic lists (event, replayed)."""
    rows = [
        Expected(n, n, 0, "t", b"k", b"", rank, CHOSEN | flags, -1, 0, "", b"")
        for n, rank in enumerate(ranks)
    ]
    copies = [
        Copy(
            n,
            n,
            0,
            "t",
            b"k",
            0,
            offset,
            None if replayed or n in backfilled else b"%016X-%016X" % (7, n),
            replayed,
        )
        for offset, (n, replayed) in enumerate(topic)
    ]
    events = paired([row for row in rows if row.identity not in gone], copies)
    for event in events:
        event.recent = recent and event.row is None
    return KeyHistory(external_sort.keep(events), WHOLE._replace(**around), external_sort.keep)


def paired(rows, copies):
    return list(Pairing(lambda entry: 0).events(external_sort.keep(rows), external_sort.keep(copies)))


def in_files():
    """Any run of two entries or more goes to a file, and a sort takes several rounds of merging."""
    return patch.multiple(external_sort, IN_MEMORY=2, _BLOCK=2, _FAN_IN=2)


def damaged(history):
    return {event.row.identity: event.verdict for event in history.events if event.verdict in DAMAGE}


def resent(history, wanted):
    return [(event.row.identity, True) for event in history.onwards_from(wanted)]


@seeded
@given(
    st.permutations(range(6)), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5))), st.integers(0, 5)
)
def test_repeats_and_any_order_by_are_no_damage_and_a_replay_ends_with_the_newest(ranks, repeats, chosen):
    topic = []
    for n in range(6):
        topic += [(n, False), *((again, False) for after, again in repeats if after == n and again <= n)]
    history = judge(ranks, topic)
    assert not damaged(history)
    replay = resent(history, lambda event: event.row.identity == chosen)
    assert [n for n, _ in replay] == list(range(chosen, 6))


@seeded
@given(st.lists(st.integers(0, 5), max_size=10))
def test_whatever_the_topic_holds_one_repair_mends_it(arrived):
    topic, first_copies = [(n, False) for n in arrived], list(dict.fromkeys(arrived))
    history = judge(range(6), topic)
    assert {n for n, verdict in damaged(history).items() if verdict == MISSING} == set(range(6)) - set(
        arrived
    )
    if len(arrived) == len(first_copies):
        assert bool(damaged(history)) == (arrived != list(range(6)))

    repair = resent(history, lambda event: event.verdict in DAMAGE)
    assert [n for n, _ in repair] == list(range(6 - len(repair), 6))
    mended = judge(range(6), topic + repair)
    assert not damaged(mended)
    assert [event.row.identity for event in mended.events] == list(range(6))


@seeded
@given(
    st.permutations(range(7)),
    st.lists(st.tuples(st.integers(0, 6), st.booleans()), max_size=12),
    st.sets(st.integers(1, 6)),
    st.sampled_from([0, PRUNED, TOMBSTONE, UNDATED]),
    st.booleans(),
    st.booleans(),
)
def test_a_key_too_long_for_memory_is_judged_the_same(ranks, topic, gone, flags, compacted, recent):
    def events():
        return judge(ranks, topic, gone=gone, flags=flags, compacted=compacted, recent=recent).events

    in_memory = events()
    with in_files():
        from_files = events()
    assert list(from_files) == in_memory
    assert isinstance(from_files, list) == (len(in_memory) < 2)


@seeded
@given(st.lists(st.integers(0, 2), min_size=2, max_size=8), st.lists(st.integers(0, 3), max_size=12))
def test_rows_that_share_an_id_share_its_records_by_value(written, arrived):
    rows = [
        Expected(1, value, 0, "t", b"k", b"", rank, 0, -1, 0, "", b"") for rank, value in enumerate(written)
    ]
    copies = [Copy(1, value, 0, "t", b"k", 0, offset, None, False) for offset, value in enumerate(arrived)]
    events = paired(rows, copies)
    with in_files():
        assert paired(rows, copies) == events
    assert sum(event.sendings for event in events) == len(copies)
    assert sorted(event.row.rank for event in events if event.row) == list(range(len(rows)))
    for value in set(written):
        firsts = [e.first[1] for e in events if e.row and e.row.value == value and e.verdict == "delivered"]
        assert firsts == [at for at, found in enumerate(arrived) if found == value][: written.count(value)]


@settings(seeded, max_examples=30)
@given(st.lists(st.integers(-(2**11), 2**11), min_size=20, max_size=60), st.integers(0, 100))
def test_parts_keep_each_number_together_and_in_order(numbers, hot):
    entries = list(enumerate([*(number * 8 for number in numbers), *[8] * hot]))
    with patch.multiple(external_sort, IN_MEMORY=2, PAGE=3):
        left, right = (external_sort.Spill(tuple, itemgetter(1)) for _ in range(2))
        left.add(entries)
        right.add(entries[::2])
        found = [[list(each) for each in part] for _, part in external_sort.parts(left, right)]
    assert sorted(entry for part, _ in found for entry in part) == entries
    for part, halved in found:
        together = {number for _, number in part}
        assert part == [entry for entry in entries if entry[1] in together]
        assert halved == [entry for entry in part if entry[0] % 2 == 0]


def test_a_missing_event_is_older_than_one_that_committed_after_the_snapshot():
    history = judge(range(2), [(1, False)], gone=[1], flags=PRUNED, recent=True)
    assert [(event.verdict, event.recent) for event in history.events] == [
        (MISSING, False),
        ("delivered", True),
    ]


@pytest.mark.parametrize(("flags", "gone"), [(TOMBSTONE, []), (PRUNED, [0]), (UNDATED, [0])])
def test_compaction_does_not_explain_a_newest_event_whose_predecessor_is_left(flags, gone):
    assert damaged(judge(range(2), [(0, False)], gone=gone, flags=flags, compacted=True)) == {1: MISSING}


def test_an_unfinished_replay_of_a_backfilled_event_is_disorder():
    history = judge(range(2), [(0, False), (1, False), (0, True)], backfilled=[0])
    assert damaged(history) == {0: "misordered"}


@seeded
@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.data())
def test_progress_names_exactly_the_rows_sent_unless_its_ties_have_changed(values, data):
    rows = [(b"id %d" % n, b"%d" % value) for n, value in enumerate(sorted(values))]
    sent = data.draw(st.integers(1, len(rows)))
    split = data.draw(st.integers(0, sent))
    progress = Progress("job")
    progress.advance(rows[:split])
    progress.advance(rows[split:sent])

    def rest(table):
        resumed = Progress.resume("job", progress.encode())
        resumed.check_ties(row for row in table if row[1].decode() == resumed.value)
        return [row for row in table if row[1].decode() >= resumed.value][resumed.ties :]

    assert rest(rows) == rows[sent:]
    assert set(rest(rows[: sent - 1] + rows[sent:])) >= set(rows[sent:])
    assert Progress.resume("another job", progress.encode()).rows == 0


def test_each_digest_is_taken_once():
    digests = Digests([5, -5, 5 + 4096, 5])
    assert [digests.take(digest) for digest in (5, 5, 5, -5, 6)] == [True, True, False, True, False]
    assert digests.count == 1
