"""The errors that the libraries raise. A message never holds a payload."""


class UsageError(Exception):
    """The connection, the tables or the options cannot do what was asked."""


class NotInTransaction(UsageError):
    """The write would have been committed on its own, apart from the business change."""


class InvalidEvent(ValueError):
    """The event cannot be written. Nothing was written, and the transaction is still usable."""


class InvalidRecord(ValueError):
    """The Kafka record's headers do not let the inbox tell whether it is a repeat."""


class OffsetsLost(Exception):
    """The group is to read `offset` next, but the partition now runs from `first` to just before `end`."""

    def __init__(self, group: str, topic: str, partition: int, offset: int, first: int, end: int) -> None:
        super().__init__(group, topic, partition, offset, first, end)
        self.group, self.topic, self.partition = group, topic, partition
        self.offset, self.first, self.end = offset, first, end

    def __str__(self) -> str:
        if self.offset < self.first:
            found = f"Kafka deleted offsets {self.offset} to {self.first - 1} before they were read"
        else:
            found = (
                f"the topic was created again or truncated, and the partition now ends at {self.end}. Whatever"
                f" it had from offset {self.offset} on is lost, and what it has now may be unread"
            )
        return (
            f"Group {self.group!r} needs offset {self.offset} of {self.topic}[{self.partition}], but {found}."
            " To go on from the oldest record that is left, stop the group's consumers and run"
            f" `kafka-consumer-groups.sh --bootstrap-server BROKER --group {self.group} --topic"
            f" {self.topic}:{self.partition} --reset-offsets --to-earliest --execute`. `relayd replay` sends"
            " the lost events again, if the outbox still has them."
        )
