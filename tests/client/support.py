from confluent_kafka import Message

from dev.processes import wait_until

DEBEZIUM_COLUMNS = """
    id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
    type varchar(255) NOT NULL, payload {}
"""


IN_2100 = 4_102_444_800_000_000
# Records that share an id, in the order read: the value, the commit time, and whether the event is new.
REUSED_ID = [
    [(b"a", 1, True), (b"a", 1, False), (b"mapped anew", 1, False), (b"a", None, False)],
    [
        (b"a", 1, True),
        (b"a", 2, True),
        (b"b", 3, True),
        (b"a", 1, False),
        (b"a", 2, False),
        (b"b", None, False),
    ],
    [(b"a", 1, True), (b"b", None, True), (b"b", None, False), (b"b", 2, False), (b"a", None, False)],
    [(b"a", None, True), (b"a", 1, False), (b"b", 2, True), (b"a", IN_2100, True), (b"a", IN_2100, False)],
]


class Abort(Exception):
    """Raised to roll a transaction back."""


def create_outbox(database, payload="jsonb", *, table="outbox", debezium=False):
    extra = "" if debezium else ", headers jsonb, seq bigint GENERATED ALWAYS AS IDENTITY"
    database.sql(f"CREATE TABLE {table} ({DEBEZIUM_COLUMNS.format(payload)}{extra})")


def sqlalchemy_url(database, driver="psycopg"):
    return database.dsn.replace("postgresql:", f"postgresql+{driver}:")


def wait_until_blocked(database, count=1):
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND wait_event_type = 'Lock'"
    wait_until(lambda: database.value(query, [database.name]) == count, "a session to wait for a lock", 30)


def message(
    id=None, *, topic="orders", partition=0, key=b"k", value=b"{}", position=None, time=1000, **headers
):
    headers |= {"id": id, "relayd-position": position, "relayd-commit-time": position and time and str(time)}
    pairs = [(name, v.encode() if isinstance(v, str) else v) for name, v in headers.items() if v is not None]
    return Message(topic=topic, partition=partition, offset=0, key=key, value=value, headers=pairs)


def position(lsn, ordinal=0, *, generation=0xA, timeline=1):
    return f"{generation:016X}-{timeline:08X}-{lsn:016X}-{ordinal:016X}"


def history_with_restores(chance, count):
    """Each event's LSN, ordinal and commit time, in the order sent. Times wander, but a restore takes time."""
    events, lsn, now = [], 0, 1000
    while len(events) < count:
        if chance.random() < 0.05:
            lsn, now = chance.randint(0, lsn), now + 100
        lsn, now = lsn + 1, now + 1
        time = now - chance.randrange(20)
        events += [(lsn, ordinal, time) for ordinal in range(chance.randint(1, 3))]
    return events


def redelivered(chance, events):
    """As by a relay or a consumer that now and then goes back a little."""
    delivered, at = [], 0
    while at < len(events):
        delivered.append(events[at])
        at = max(0, at - chance.randrange(20)) if chance.random() < 0.05 else at + 1
    assert len(delivered) > 1.2 * len(events)
    return delivered
