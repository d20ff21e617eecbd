"""Which errors a new session settles, and which need an operator.

Each client library's own table is beside its connection code. An error in neither is a bug, and ends the
process without confirming anything.
"""

import psycopg
from confluent_kafka import KafkaException

from relayd.kafka import clients
from relayd.postgres import connection

# These halts stop the stream but leave the store sound, so its letters can still be released.
STREAM_FAULTS = (
    "slot_lost",
    "slot_moved",
    "publication_changed",
    "table_changed",
    "table_missing",
    "table_unusable",
    "synchronous_standby",
    "moving_rows",
    "unstreamed_rows",
)


def fault_of(error: Exception) -> Exception:
    if isinstance(error, psycopg.Error):
        return connection.classify(error)
    if isinstance(error, KafkaException):
        return clients.classify(error.args[0])
    return error
