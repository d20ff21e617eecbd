"""Decoding frames, and resuming from a checkpoint."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relayd.core.checkpoint import Checkpoint, Forked, resume_from
from relayd.core.dispatch import CannotStore, NeedsLookup
from relayd.core.lsn import TimelineHistory, format_lsn, parse_lsn
from relayd.core.partition_queues import Topic, TopicInfo
from relayd.core.pgoutput import MalformedFrame, parse_row
from tests.core import frames
from tests.core.frames import begin, commit, insert, keepalive, message, relation

SEEDED = settings(derandomize=True, deadline=None, max_examples=500)
SECRET = b"s3cr3t-payload"
ROW = (b"1", b"a", b"key", b"plain", SECRET)
AS_MESSAGE = b'{"id": "m", "aggregatetype": "a", "aggregateid": "key", "type": "plain", "payload": 1}'
PROMOTED = TimelineHistory.parse(2, "1\t0/64\tno recovery target specified\n")


class Bench:
    def __init__(self, **options):
        self.sent = []
        self.reader, dispatcher, self.tracker = frames.wire(
            lambda *record: self.sent.append(record), **options
        )
        topic = dispatcher.topics["a",] = Topic("a", TopicInfo(1, 1000))
        topic.established = [True]
        self.queues, self.blocked = dispatcher.queues, dispatcher.blocked

    def read(self, *sequence):
        self.reader.frames += sequence
        batch = self.tracker.new_batch()
        try:
            self.reader.read(batch)
        finally:
            self.queues.hand_over()
        return batch

    def headers(self, name):
        return [dict(record[7])[name].decode() for record in self.sent]


@SEEDED
@given(st.lists(st.none() | st.binary(max_size=300), max_size=40))
def test_the_decoder_gives_the_row(row):
    assert parse_row(insert(*row)) == row


@SEEDED
@given(
    st.permutations([*frames.COLUMNS, "x", "y", "z"]),
    st.lists(st.none() | st.binary(), min_size=4, max_size=4),
)
def test_columns_are_found_wherever_they_are(columns, values):
    row = dict(zip(frames.COLUMNS, ROW, strict=True)) | dict(zip(["payload", *"xyz"], values, strict=True))
    bench = Bench()
    bench.read(relation(columns), begin(10), insert(*map(row.get, columns)))
    assert [record[:3] for record in bench.sent] == [("a", row["payload"], b"key")]


@SEEDED
@given(
    key=st.none() | st.binary(max_size=20),
    payload=st.none() | st.binary(max_size=20) | st.just(bytes(2000)),
    kind=st.sampled_from([b"plain", b"drop", b"no route"]),
    blocked=st.booleans(),
)
def test_the_hot_loop_does_what_the_dispatcher_does(key, payload, kind, blocked):
    outcomes = []
    for start_lsn in (0, 11):  # the second keeps the event off the fast path
        bench = Bench()
        bench.reader._slow_until = start_lsn
        if blocked:
            bench.blocked.adjust(key, "a", 1, 1)
        batch = bench.read(relation(), begin(10, time=5), insert(b"1", b"a", key, kind, payload))
        sent = [(*record[:4], *record[5:]) for record in bench.sent]
        outcomes.append(
            (sent, batch.topics, batch.bytes, batch.dropped, batch.changes, len(batch.commit_times))
        )
    assert outcomes[0] == outcomes[1]


@SEEDED
@given(st.data())
def test_a_damaged_frame_is_read_or_gives_the_one_error(data):
    stream = [
        relation(),
        begin(10),
        insert(*ROW),
        message(b"outbox", AS_MESSAGE),
        commit(10, 20),
        keepalive(30),
    ]
    index = data.draw(st.sampled_from(range(len(stream))))
    frame = stream[index]
    start = data.draw(st.integers(0, len(frame)))
    end = data.draw(st.sampled_from([start, start + 1, start + 4, len(frame)]))
    stream[index] = frame[:start] + data.draw(st.binary(max_size=6)) + frame[end:]

    error = ""
    try:
        with suppress(NeedsLookup, CannotStore):
            Bench().read(*stream)
    except MalformedFrame as fault:
        error = str(fault)
    assert SECRET.decode() not in error


@pytest.mark.parametrize(
    "frame",
    [insert(*ROW), begin(10), commit(10, 20), keepalive(5), relation(), message(b"outbox", AS_MESSAGE)],
    ids=["insert", "begin", "commit", "keepalive", "relation", "message"],
)
def test_a_frame_that_is_cut_short_anywhere_is_malformed(frame):
    for length in range(len(frame)):
        bench = Bench()
        bench.read(relation(), *[begin(10)] * (frame != begin(10)))
        with pytest.raises(MalformedFrame, match="not valid pgoutput"):
            bench.read(frame[:length])
        assert not bench.sent


@pytest.mark.parametrize(
    "stream",
    [
        [relation(), insert(*ROW)],
        [begin(10), insert(*ROW)],
        [relation(), begin(10), insert(*ROW, b"one too many")],
        [relation(), begin(10), insert(*ROW[:4], None)[:-1] + b"u"],
        [begin(10), begin(20)],
        [commit(10, 20)],
        [begin(10), frames.data(b"S" + bytes(5))],
    ],
    ids=["no begin", "no relation", "columns", "unchanged value", "two begins", "lone commit", "streaming"],
)
def test_frames_that_cannot_follow_each_other_are_malformed(stream):
    bench = Bench()
    with pytest.raises(MalformedFrame):
        bench.read(*stream)
    assert not bench.sent


def test_ordinals_count_events_that_are_not_relayed_but_no_other_frames():
    bench = Bench(history=PROMOTED)
    foreign = [relation(["x"], oid=99), insert(b"x", oid=99), message(b"other", b"")]
    no_events = [message(b"outbox", AS_MESSAGE, transactional=False), frames.data(b"D"), keepalive(5)]
    batch = bench.read(
        begin(99), relation(), insert(*ROW), *foreign, *no_events, message(b"outbox", AS_MESSAGE)
    )
    bench.read(commit(99, 100), begin(100), insert(*ROW))

    assert bench.headers("relayd-position") == [
        f"{frames.GENERATION}-{timeline:08X}-{lsn:016X}-{ordinal:016X}"
        for timeline, lsn, ordinal in [(1, 99, 0), (1, 99, 3), (2, 100, 0)]
    ]
    assert batch.ignored_messages == 1


def test_a_keepalive_inside_a_transaction_is_no_progress():
    bench = Bench()
    assert bench.read(keepalive(5), relation(), begin(10), insert(*ROW), keepalive(10)).lsn == 5
    assert bench.read(commit(10, 20), keepalive(3)).lsn == 20


def test_a_table_described_again_waits_for_the_catalog_to_be_seen():
    bench = Bench()
    bench.reader.validated_lsn = 10
    with pytest.raises(NeedsLookup):
        bench.read(begin(10), relation(), insert(*ROW))
    assert not bench.sent

    bench.reader.validated_lsn = 20
    bench.read()
    assert bench.headers("id") == ["1"]


MARK = Checkpoint(timeline=1, lsn=60, commit_lsn=30, commit_time=5, xid=7, events=1)


def test_nothing_is_confirmed_until_the_checkpoints_transaction_has_come_again():
    bench = Bench(resume=MARK)
    assert bench.read(relation(), begin(10), insert(*ROW), commit(10, 20), keepalive(30)).lsn == 0
    assert bench.read(begin(30, time=5), insert(*ROW), insert(b"2", *ROW[1:]), commit(30, 40)).lsn == 40
    assert bench.headers("id") == ["2"]


@pytest.mark.parametrize(
    "stream",
    [
        [begin(30, xid=8, time=5)],
        [begin(30, time=6)],
        [begin(31, time=5)],
        [keepalive(31)],
        [begin(30, time=5), insert(*ROW), commit(30, 40), begin(50), insert(*ROW)],
    ],
    ids=["other xid", "other time", "passed by a commit", "passed while idle", "event in an idle stretch"],
)
def test_a_log_that_differs_from_the_one_relayed_is_a_fork(stream):
    bench = Bench(resume=MARK)
    with pytest.raises(Forked):
        bench.read(relation(), *stream)
    assert not bench.sent


@pytest.mark.parametrize(
    ("checkpoint", "flushed"),
    [
        (Checkpoint(1, 200, 100), 500),
        (Checkpoint(3, 50, 40), 500),
        (Checkpoint(2, 200, 150), 150),
        (Checkpoint(2, 200, 150), 199),
    ],
    ids=["past the fork", "other branch", "commit not in the log", "read past the log"],
)
def test_a_server_that_lacks_what_was_relayed_is_refused(checkpoint, flushed):
    with pytest.raises(Forked):
        resume_from(checkpoint, PROMOTED, 10, flushed)


def test_a_failover_that_lost_only_idle_log_is_followed():
    assert resume_from(Checkpoint(1, 200, 90, events=2), PROMOTED, 10, 150) == Checkpoint(
        2, 100, 90, events=2
    )


@SEEDED
@given(st.integers(0, 2**64 - 1))
def test_positions_survive_their_text_form(lsn):
    assert parse_lsn(format_lsn(lsn)) == lsn
