"""Finding the partition counts that `relayd repartition` stored, and a restore of the database has undone."""

from relayd.core.partition_queues import TopicInfo
from relayd.kafka import consumer
from relayd.kafka.admin import Cluster
from relayd.kafka.producer import PARTITIONERS
from relayd.mapping.position_headers import POSITION_HEADER
from relayd.postgres.connection import Connection
from relayd.postgres.partition_counts import Count, in_use, read_counts, save_counts

_SAMPLE = 200  # records from the end of each partition


def restore_counts(conn: Connection, cluster: Cluster, slot: str) -> None:
    """If relayd's records are in partitions that count as unused, store the count that put them there."""
    counts, partitioner = read_counts(conn, slot), PARTITIONERS[cluster.settings.partitioner]
    for topic, info in cluster.describe(counts).items():
        if not isinstance(info, TopicInfo) or (used := in_use(counts, topic, info)) == info.partitions:
            continue
        ends = consumer.offsets(cluster, {topic: info.partitions}, end=True)
        spans = {place: range(max(end - _SAMPLE, 0), end) for place, end in ends.items() if place[1] >= used}
        placed = {
            (message.key(), message.partition())
            for page in consumer.read(cluster, spans)
            for message in page
            if message.key() is not None and POSITION_HEADER in dict(message.headers() or ())
        }
        # The largest count that explains most of them: the topic may have been repartitioned twice.
        for count in range(info.partitions, used, -1):
            if 2 * sum(partitioner(key, count) == partition for key, partition in placed) > len(placed):
                save_counts(conn, slot, {topic: Count(info.id, count)})
                break
