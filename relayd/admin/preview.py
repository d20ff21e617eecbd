"""Work out the records that rows would become. Sends nothing, and creates nothing at either end."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import psycopg

from relayd.admin import preview_rows
from relayd.admin.preview_rows import Rows
from relayd.core.dead_letter import BlockedKeys, Rejection
from relayd.core.dispatch import Dispatcher
from relayd.core.partition_queues import PartitionQueues, Topic, TopicInfo
from relayd.errors import CommandError, ConfigError, Fault, Reason
from relayd.kafka.admin import LARGEST_REQUEST, Cluster, TopicStatus, for_delivery, missing_among
from relayd.kafka.producer import PARTITIONERS
from relayd.mapping.record import Record, Unroutable
from relayd.mapping.row import MESSAGE_COLUMNS
from relayd.postgres.catalog import Table, read_table
from relayd.postgres.connection import Connection, connect
from relayd.postgres.partition_counts import Count, in_use, read_counts
from relayd.postgres.rows import Ordered
from relayd.settings.addresses import names_a_database
from relayd.settings.model import Settings
from relayd.text import suggestion


class PreviewedTopic(msgspec.Struct):
    topic: str
    partition: int | None = None  # None if it cannot be told, or if any will do
    rejection: Rejection | None = None


class PreviewedRow(msgspec.Struct):
    outbox: str
    id: str | None
    route: int | None
    outcome: Literal["send", "drop", "dead_letter"]
    record: Record | None = None
    verdict: Unroutable | None = None
    destinations: list[PreviewedTopic] = []


class Preview(msgspec.Struct):
    settings: Settings
    events: list[PreviewedRow] = []
    notes: list[str] = []
    counts: dict[str, Count] = {}  # of the partitions that the relay uses

    def add_tables(self, outbox: str | None, where: str | None, limit: int) -> None:
        names = [name for name in self._chosen(outbox) if self.settings.outboxes[name].table]
        if not names:
            raise ConfigError("Messages are in no table. Put some in a JSON file, and pass it with --file.")
        with connect(self.settings.postgres) as conn:
            for name in names:
                table = self._table(conn, name)
                ordered = Ordered.of(conn, name, self.settings.outboxes[name], table, needed=False)
                rows = preview_rows.from_table(conn, ordered, where, limit)
                self._add(name, rows, check=True)
                if not rows.rows:
                    found = "no row that matches" if where else "no rows"
                    self.notes.append(
                        f"{table.name} has {found}. To try some out, pass a JSON file with --file."
                    )

    def add_file(self, outbox: str | None, path: Path, limit: int | None) -> None:
        name, *others = self._chosen(outbox)
        if others:
            raise ConfigError(f"Say whose rows these are with --outbox: {', '.join([name, *others])}.")
        objects = preview_rows.read_objects(path)[:limit]
        if not objects:
            raise ConfigError(f"{path}: has no rows.")
        if self.settings.outboxes[name].messages:
            self._add(name, Rows(MESSAGE_COLUMNS, [(content,) for content in objects]))
        elif rows := self._as_stored(name, objects, path):
            self._add(name, rows, check=True)
        else:
            self._add(name, preview_rows.as_written(objects, path))

    def place(self, partitions: int | None) -> None:
        """Find each record's partition, and any rejection by its topic."""
        names = {destination.topic for event in self.events for destination in event.destinations}
        partitioner = PARTITIONERS[self.settings.kafka.partitioner]
        dispatcher = Dispatcher(PartitionQueues(_never_produce, partitioner), BlockedKeys(), 0)
        for name, found in self._describe(names, partitions).items():
            verdict = for_delivery(name, found, self.settings.delivery)
            if isinstance(verdict, TopicInfo):
                dispatcher.topics[name,] = Topic(name, verdict)
                dispatcher.topics[name,].partitions = in_use(self.counts, name, verdict)
            elif verdict.cause == Reason.MISSING_TOPIC:
                self.notes.append(
                    f"Topic {name} does not exist yet. Pass --partitions to see where keys would go."
                )
            else:
                dispatcher.rejected[name] = verdict
        for event in self.events:
            for destination in event.destinations:
                assert event.record is not None
                key, partition = event.record.key, event.record.partition
                if not dispatcher.unknown([destination.topic]):
                    destination.rejection = dispatcher.rejection(destination.topic, event.record)
                if partition >= 0:
                    destination.partition = partition
                elif key is not None and (topic := dispatcher.topics.get((destination.topic,))):
                    destination.partition = partitioner(key, topic.partitions)

    def _describe(self, names: Collection[str], partitions: int | None) -> dict[str, TopicStatus]:
        kafka = self.settings.kafka
        if partitions or not names:
            return dict.fromkeys(names, TopicInfo(partitions or 1, LARGEST_REQUEST))
        advice = "so partitions are not shown. Pass --partitions to assume a number."
        if not kafka.bootstrap_servers:
            self.notes.append(f"kafka.bootstrap_servers is not set, {advice}")
            return {}
        try:
            cluster = Cluster(kafka)
            cluster.require_reachable()
            statuses = cluster.describe(sorted(names))
        except Fault as fault:
            self.notes.append(f"{fault}\nKafka was not asked, {advice}")
            return {}
        if kafka.create_topics:
            for name in missing_among(statuses):
                statuses[name] = TopicInfo(kafka.create_topics.partitions, LARGEST_REQUEST)
        return statuses

    def _chosen(self, outbox: str | None) -> list[str]:
        names = list(self.settings.outboxes)
        if outbox is not None and outbox not in names:
            raise ConfigError(f"--outbox: the config has no outbox {outbox!r}; {suggestion(outbox, names)}")
        return [outbox] if outbox else names

    def _table(self, conn: Connection, name: str) -> Table:
        written, where = self.settings.outboxes[name].table or "", f"outboxes.{name}.table"
        if (table := read_table(conn, written, where=where)) is None:
            raise CommandError(
                f"{where}: database {conn.info.dbname} has no table {written}. `relayd init` looks for it."
            )
        with suppress(psycopg.errors.InsufficientPrivilege):  # a developer's role may see only the outbox
            self.counts = read_counts(conn, self.settings.postgres.slot)
        return table

    def _as_stored(self, name: str, objects: Sequence[bytes], path: Path) -> Rows | None:
        postgres = self.settings.postgres
        if names_a_database(postgres.dsn):
            try:
                with connect(postgres) as conn:
                    return preview_rows.as_stored(conn, self._table(conn, name), objects, path)
            except (CommandError, Fault) as fault:
                self.notes.append(str(fault))
        self.notes.append("With no table to consult, values are shown as they are in the file.")
        return None

    def _add(self, name: str, rows: Rows, *, check: bool = False) -> None:
        plan = self.settings.routers()[name].plan(rows.columns)
        if check and plan.problems:
            raise ConfigError(*plan.problems)
        for row in rows.rows:
            self.events.append(event := PreviewedRow(name, plan.event_id(row), plan.match(row), "drop"))
            try:
                event.record = plan.route(row, None)
            except Unroutable as verdict:
                event.outcome, event.verdict = "dead_letter", verdict
            if event.record is not None:
                event.outcome, event.destinations = "send", list(map(PreviewedTopic, event.record.topics))


def _never_produce(*_: object) -> None:
    raise AssertionError("a preview sends nothing")
