"""Routing one row through an outbox's YAML, with no servers."""

import pytest
import yaml

from relayd.mapping import type_oids
from relayd.mapping.record import Unroutable
from relayd.mapping.row import Column
from relayd.settings.outboxes import OutboxSettings
from relayd.settings.yaml_file import read_documents

USUAL = {"id": "e1", "aggregatetype": "Order", "aggregateid": "k", "payload": "{}"}


def router(outbox):
    text = outbox if isinstance(outbox, str) else yaml.safe_dump(outbox, sort_keys=False)
    (document,) = read_documents(None, (text or "{}").encode())
    return OutboxSettings(**document.content).router("o", frozenset({"own.cursors"}))


def table(**columns):
    """A layout and a row. A column is its text, or (type, text), or (Column, text)."""
    layout, row = [], []
    for name, column in (USUAL | columns).items():
        kind, value = column if isinstance(column, tuple) else ("text", column)
        typed = kind if isinstance(kind, Column) else Column(name, getattr(type_oids, kind.upper()))
        layout.append(typed._replace(name=name))
        row.append(value.encode() if isinstance(value, str) else value)
    return tuple(layout), row


def route(outbox="", /, **columns):
    layout, row = table(**columns)
    plan = router(outbox).plan(layout)
    return plan.route([value if index in plan.needs else None for index, value in enumerate(row)], None)


def verdict(outbox="", /, **columns):
    with pytest.raises(Unroutable) as raised:
        route(outbox, **columns)
    return raised.value


def problems(outbox="", /, **columns):
    return router(outbox).plan(table(**columns)[0]).problems
