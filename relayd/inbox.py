"""Handle each event once, however often Kafka delivers it. See docs/inbox.md.

`conn` is a psycopg connection, a SQLAlchemy session or connection, or a Django connection.
"""

from relayd._client.acceptance import Inbox, create_tables, create_tables_async
from relayd._client.consuming import Retry, consume, consume_async
from relayd._client.errors import InvalidRecord, NotInTransaction, OffsetsLost, UsageError
from relayd._client.records import Record

__all__ = [
    "Inbox",
    "InvalidRecord",
    "NotInTransaction",
    "OffsetsLost",
    "Record",
    "Retry",
    "UsageError",
    "consume",
    "consume_async",
    "create_tables",
    "create_tables_async",
]
