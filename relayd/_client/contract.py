"""What the Python `emit` and the SQL function must agree on: the columns, the size limit and the locks.

The relay publishes in commit order. For that to be the order of emitting, a transaction holds an advisory
lock on each aggregate from its emit until it ends.

Advisory locks fill a table of fixed size that the whole server shares, so there are two levels. Every
aggregate type hashes to one of 64 coarse locks, or gates. An emit locks its gate shared, then its aggregate
exclusively. A transaction with too many aggregates takes their gates exclusively instead.

A call that takes several locks takes them by gate, then by aggregate, so two such calls cannot deadlock.
"""

COLUMNS = ("id", "aggregatetype", "aggregateid", "type", "payload")

# Kafka's clients refuse records over 1,000,000 bytes by default; the rest is room for the relay's headers.
MAX_BYTES = 990_000

LOCKS_PER_CALL = 128
LOCKS_PER_TRANSACTION = 1000

_GATES = int.from_bytes(b"rlyd")
# A setting local to the transaction is rolled back with a savepoint, as the locks are.
_COUNT_LOCK = (
    "set_config('relayd.locks', CAST(CAST('0' || coalesce(current_setting('relayd.locks', true), '') AS int)"
    " + 1 AS text), true)"
)


def gate_of(aggregate_type: str) -> str:
    """Like the other functions here, this takes and returns SQL expressions."""
    return f"hashtext({aggregate_type}) & 63"


def key_of(aggregate_type: str, aggregate_id: str) -> str:
    return f"hashtextextended({aggregate_id}, hashtextextended({aggregate_type}, 0))"


def lock_gate(gate: str) -> str:
    return f"pg_advisory_xact_lock({_GATES}, {gate})"


def lock_aggregate(gate: str, key: str) -> str:
    """Always true. CASE is what fixes the order in which Postgres evaluates the parts."""
    return (
        f"CASE WHEN CAST({_COUNT_LOCK} AS int) > {LOCKS_PER_TRANSACTION} THEN {lock_gate(gate)}"
        f" WHEN pg_advisory_xact_lock_shared({_GATES}, {gate}) IS NOT NULL"
        f" THEN pg_advisory_xact_lock({key}) END IS NOT NULL"
    )
