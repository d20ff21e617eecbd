"""Work that runs in the session's loop, beside the stream."""

from collections.abc import Collection
from enum import Enum, auto

from relayd.relay.monitor import Observation
from relayd.relay.tasks import Task


class Traffic(Enum):
    """What goes through the sender."""

    STREAM = auto()
    BACKFILL = auto()
    RESEND = auto()  # a replay, a repair or a recovery
    REDRIVE = auto()


class Job:
    """The session steps `run` every 50 to 250 ms, and whenever a worker has finished."""

    @property
    def busy(self) -> bool:
        """While true, it is stepped every few milliseconds."""
        return False

    @property
    def pauses(self) -> Collection[Traffic]:
        """What the sender must hold back just now."""
        return ()

    def observe(self, observation: Observation) -> None:
        """Called with each new observation in which this session is the leader."""

    def run(self) -> Task[None]:
        """Never ends."""
        raise NotImplementedError

    def close(self) -> None:
        pass
