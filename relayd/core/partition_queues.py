"""Getting a record into its partition without letting it overtake another.

A broker that has no state for a producer on a partition accepts any sequence number. If the first batch gets a
retriable error and a second is already on its way, the second is stored and the first never is. So only one record
is sent until the partition has acknowledged it, which establishes the sequence, and the others wait here. For that,
relayd has to choose the partition itself.

Records also wait until the end of the loop's turn, and are then produced one partition at a time. The client library
sends and frees by partition, and having each one's records together in memory nearly halves what that costs.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import starmap
from typing import Any, NamedTuple, TypeAlias

from relayd.core.ack_tracker import Batch, DeliveryReport
from relayd.mapping.record import Record

# confluent_kafka.Producer.produce. It is called by position, because keywords double its cost:
# topic, value, key, partition, callback, None, timestamp, headers.
Produce: TypeAlias = Callable[..., None]
Partitioner: TypeAlias = Callable[[bytes, int], int]


class TopicInfo(NamedTuple):
    partitions: int
    limit: int  # the most bytes of key, value and headers in one record
    compacted: bool = False
    timestamps: range = range(2**63)  # those it takes, in milliseconds
    expires: bool = True  # by age or size
    id: str = ""  # new when the topic is deleted and made again


class Topic:
    __slots__ = ("established", "establishing", "info", "limit", "name", "partitions", "waiting")

    def __init__(self, name: str, info: TopicInfo) -> None:
        self.name = name
        self.waiting: defaultdict[int, list[tuple[Any, ...]]] = defaultdict(list)  # arguments, by partition
        self.establishing: set[int] = set()  # partitions whose first record is on its way
        self.update(info, info.partitions)
        self.reset_sequences()

    def update(self, info: TopicInfo, partitions: int) -> None:
        """Keys are hashed over `partitions`; the topic may have more."""
        self.info, self.limit, self.partitions = info, info.limit, partitions

    def reset_sequences(self) -> None:
        """A broker forgets a producer that is idle for long, so each sequence is established again now and then."""
        self.established = [False] * self.info.partitions


class PartitionQueues:
    def __init__(self, produce: Produce, partitioner: Partitioner) -> None:
        self.produce = produce
        self.partitioner = partitioner
        self.due: set[Topic] = set()  # those that may have records to hand over
        self._keyless = 0

    def send(self, batch: Batch, topic: Topic, record: Record) -> None:
        key, partition = record.key, record.partition
        if partition < 0 and key is not None:
            partition = self.partitioner(key, topic.partitions)
        elif partition < 0:
            self._keyless += 1
            partition = self._keyless // 64 % topic.partitions  # in runs, so that they batch
        batch.topics.append(topic.name)
        batch.bytes += record.size
        topic.waiting[partition].append(
            (
                topic.name,
                record.value,
                key,
                partition,
                batch.on_delivery,
                None,
                record.timestamp,
                record.headers,
            )
        )
        self.due.add(topic)

    def hand_over(self) -> None:
        """Give the producer every record that may go."""
        while self.due:
            topic = self.due.pop()
            for partition in list(topic.waiting):
                if topic.established[partition]:
                    deque(starmap(self.produce, topic.waiting.pop(partition)), 0)
                elif partition not in topic.establishing:
                    self._establish(topic, partition)

    def _establish(self, topic: Topic, partition: int) -> None:
        name, value, key, _, callback, *rest = topic.waiting[partition].pop(0)
        if not topic.waiting[partition]:
            del topic.waiting[partition]

        def on_delivery(error: object, report: DeliveryReport) -> None:
            if callback(error, report):
                topic.establishing.remove(partition)
                topic.established[partition] = True
                self.due.add(topic)

        topic.establishing.add(partition)
        self.produce(name, value, key, partition, on_delivery, *rest)
