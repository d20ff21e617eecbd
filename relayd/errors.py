"""Every way in which relayd can fail: what each causes, and its fix. The runbook is tested against this table.

A message says where, what was found, what is needed and how to fix it. It never holds a password or a payload.
An exception that is none of the classes here is a bug, and ends the process without confirming anything.
"""

from enum import Enum, StrEnum, auto
from typing import Self


class Effect(Enum):
    RETRY = auto()  # the session ends, and a new one starts from the slot; a side job just tries again
    HOLD_KEY = auto()  # the event becomes a dead letter, and later events of its key wait behind it
    HOLD_TOPIC = auto()  # the topic's events become dead letters, and are sent by themselves when it is back
    HALT = auto()  # exit 1 at start; later, the relay stops confirming until the cause is gone
    RECOVER = auto()  # a halt that only `relayd recover` ends, since events may have been missed


_RETRY, _HOLD_KEY, _HOLD_TOPIC, _HALT, _RECOVER = Effect


class Reason(StrEnum):
    """The values are metric labels, and are stored with dead letters, so they never change."""

    effect: Effect
    fix: str

    def __new__(cls, value: str, effect: Effect = Effect.HALT, fix: str = "") -> Self:
        reason = str.__new__(cls, value)
        reason._value_, reason.effect, reason.fix = value, effect, fix
        return reason

    __repr__ = str.__repr__

    # fmt: off
    POSTGRES = "postgres", _RETRY, "Look at Postgres's log, its restarts, and any proxy's idle timeout."
    POSTGRES_STALLED = "postgres_stalled", _RETRY, "Look at the network, the load and `postgres.sender_timeout`."
    KAFKA = "kafka", _RETRY, "Look at the brokers' logs, and run `relayd check`."
    KAFKA_STALLED = "kafka_stalled", _RETRY, "Look at the leaders and in-sync replicas."
    KAFKA_FENCED = "kafka_fenced", _RETRY, "Look for long pauses, or another producer with this id."
    DEPOSED = "deposed", _RETRY, "Find out why this relay lost its connection."
    PAUSED = "paused", _RETRY, "Look for CPU limits, swapping or a suspended machine."
    RELOAD = "reload", _RETRY, "Run `relayd check`, and fix the config before the next restart."
    PRUNE = "prune", _RETRY, "Run `relayd check`."

    HELD = "held", _HOLD_KEY, "Retry or discard the key's first dead letter."
    NOT_DUE = "not_due", _HOLD_KEY, "Wait. It is sent at that time."
    TOO_LARGE = "too_large", _HOLD_KEY, "Raise the topic's limit or edit the event, and retry."
    NO_ROUTE = "no_route", _HOLD_KEY, "Add a route, and retry."
    REFUSED = "refused", _HOLD_KEY, "Change the route or edit the event, and retry."
    ILLEGAL_HEADER = "illegal_header", _HOLD_KEY, "Edit the event, and retry."
    ILLEGAL_TOPIC = "illegal_topic", _HOLD_KEY, "Change the route or edit the event, and retry."
    NULL_KEY = "null_key", _HOLD_KEY, "Give the event a key, and retry."
    MISSING_FIELD = "missing_field", _HOLD_KEY, "Change the mapping or edit the event, and retry."
    NOT_JSON = "not_json", _HOLD_KEY, "Change the mapping or edit the event, and retry."
    BAD_VALUE = "bad_value", _HOLD_KEY, "Change the mapping or edit the event, and retry."
    SCHEMA = "schema", _HOLD_KEY, "Change the schema or edit the event, and retry."
    NO_PARTITION = "no_partition", _HOLD_KEY, "Add partitions or edit the event, and retry."
    BAD_TIMESTAMP = "bad_timestamp", _HOLD_KEY, "Widen the topic's limits or edit the event, and retry."

    MISSING_TOPIC = "missing_topic", _HOLD_TOPIC, "Create the topic, or set `kafka.create_topics`."
    NOT_AUTHORIZED = "not_authorized", _HOLD_TOPIC, "Add the ACLs that `relayd check` prints."
    COMPACTED_TOPIC = "compacted_topic", _HOLD_TOPIC, "Set `delivery: exactly_once`, and restart."
    REPARTITIONING = "repartitioning", _HOLD_TOPIC, "Wait for `relayd repartition` to end."

    SLOT_LOST = "slot_lost", _RECOVER, "Do not make a slot by hand."
    UNSTREAMED_ROWS = "unstreamed_rows", _RECOVER, "If the rows are not wanted, trust the partition instead."
    SLOT_MOVED = "slot_moved", _RECOVER, "Find the program that moved it, and stop it."
    PUBLICATION_CHANGED = "publication_changed", _RECOVER, "If only `postgres.publication` changed, set it back."
    TABLE_CHANGED = "table_changed", _RECOVER, "If it was only renamed, change `table` instead."
    FORKED = "forked", _RECOVER, "Tell the consumers' owners. On a copy, tear down instead."
    DIFFERENT_CLUSTER = "different_cluster", _RECOVER, "Fix a wrong DSN instead. On a copy, tear down instead."
    CURSOR_LOST = "cursor_lost", _RECOVER, "Fix a wrong Kafka address or cursor topic instead."
    GAP = "gap", _RECOVER, "If it was a teardown, run that again instead."

    POSTGRES_REFUSED = "postgres_refused", _HALT, "Fix what the message names."
    POSTGRES_ERROR = "postgres_error", _HALT, "Run `relayd check`."
    PRIVILEGES = "privileges", _HALT, "Have a DBA run the SQL in the message."
    WAL_LEVEL = "wal_level", _HALT, "Set it, and restart Postgres."
    SYNCHRONOUS_STANDBY = "synchronous_standby", _HALT, "List the real standbys by name."
    SLOT_UNKNOWN = "slot_unknown", _HALT, "Choose another `postgres.slot`, or run `relayd setup --adopt`."
    SLOT_UNUSABLE = "slot_unusable", _HALT, "Choose another `postgres.slot`."
    TABLE_MISSING = "table_missing", _HALT, "Fix `table`, or run `relayd setup --create-table`."
    TABLE_UNUSABLE = "table_unusable", _HALT, "Do as the message says."
    MOVING_ROWS = "moving_rows", _HALT, "Set `new_rows`, and send SIGHUP."
    ORIGINAL_RUNNING = "original_running", _HALT, "Tear down on the copy, or stop the original's relay."
    EXISTING_ROWS = "existing_rows", _HALT, "Set `existing_rows`."
    OUTBOX_MISSING = "outbox_missing", _HALT, "Put it back, or run `relayd setup --forget NAME`."
    NOT_SET_UP = "not_set_up", _HALT, "Check `postgres.dsn` and `postgres.slot`, or run `relayd setup`."
    RESEND_REFUSED = "resend_refused", _HALT, "Fix the topic, or give the request up as the message says."
    SCHEMA_VERSION = "schema_version", _HALT, "Upgrade this relayd."
    CONFIG = "config", _HALT, "Run `relayd check`, fix the config, and send SIGHUP."
    LISTEN = "listen", _HALT, "Choose another `http.listen`."
    MALFORMED_FRAME = "malformed_frame", _HALT, "Connect straight to Postgres. If it stays, report a bug."
    KAFKA_REFUSED = "kafka_refused", _HALT, "Run `relayd check`."
    KAFKA_SETTINGS = "kafka_settings", _HALT, "Fix what the message names."
    CURSOR_TOPIC = "cursor_topic", _HALT, "Run the command in the message."
    HANGING_TRANSACTION = "hanging_transaction", _HALT, "Abort it as the message says."
    UNSENDABLE_EVENT = "unsendable_event", _HALT, "Fix the topic, or fix the routes and send SIGHUP."
    COLUMN_MISSING = "column_missing", _HALT, "Map the new name, add `renamed_columns`, and send SIGHUP."
    DEAD_LETTERS_FULL = "dead_letters_full", _HALT, "Retry or discard some, or raise the limit and send SIGHUP."
    DEAD_LETTERS_UNWRITABLE = "dead_letters_unwritable", _HALT, "Look for a lock, a full disk or a missing grant."
    # fmt: on


# These halts stop the stream but leave the dead-letter store sound, so it can still be redriven.
REDRIVE_ALLOWED = {
    Reason.SLOT_LOST, Reason.SLOT_MOVED, Reason.PUBLICATION_CHANGED, Reason.SYNCHRONOUS_STANDBY, Reason.TABLE_CHANGED,
    Reason.TABLE_MISSING, Reason.TABLE_UNUSABLE, Reason.MOVING_ROWS, Reason.UNSTREAMED_ROWS,
}  # fmt: skip

RECOVER_ADVICE = "Run `relayd recover` to find what was missed, send it, and carry on."
COPY_ADVICE = (
    "If this server replaces the old one, run `relayd recover` to find what was missed, send it, and carry on. "
    "If it is a copy and the original is still in use, run `relayd teardown --force` here, which leaves the "
    "original alone, and give this relay other topics or another Kafka cluster."
)


class ConfigError(Exception):
    """The configuration or the command line is wrong: exit 2. Holds every problem that was found."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = list(problems)


class CommandError(Exception):
    """A command cannot do what it was asked to: exit 1. A relay never raises it."""


class Fault(Exception):
    """`found` is the message without `advice`, for a command that gives advice of its own."""

    def __init__(self, reason: Reason, found: str, advice: str = "") -> None:
        super().__init__(f"{found} {advice}" if advice else found)
        self.reason, self.found = reason, found


class NeedsOperator(Fault):
    """Its reason's effect is HALT or RECOVER."""


class Transient(Fault):
    """Its reason's effect is RETRY."""
