"""Which topic names an event may be sent to."""

import re

_LEGAL = re.compile(r"[a-zA-Z0-9._-]{1,249}")
# Kafka's own topics, and those in which Confluent's components keep their state.
_INTERNAL = re.compile(r"__.*|_schemas|_confluent.*")


def topic_fault(name: str, reserved: frozenset[str] = frozenset()) -> str | None:
    """Why events cannot go to this topic, or None if they can."""
    if not _LEGAL.fullmatch(name) or name in (".", ".."):
        return "is not a legal topic name (1 to 249 of a-z, A-Z, 0-9, '.', '_' and '-')"
    # Kafka lets only one of two names exist if they differ just in '.' against '_'.
    colliding = name.replace(".", "_")
    if _INTERNAL.fullmatch(colliding):
        return "is kept for Kafka's internal use"
    if any(colliding == own.replace(".", "_") for own in reserved):
        return "is kept for relayd's own use"
    return None
