"""One relay, as the process sees it: its threads, its probes, reloading and stopping."""

import time
from collections.abc import Callable

import structlog

from relayd.daemon.status_writer import StatusWriter
from relayd.daemon.supervisor import Supervisor
from relayd.deadletters.counter import DeadLetterCounter
from relayd.deadletters.queries import any_due
from relayd.errors import ConfigError, Reason
from relayd.postgres.drift import require_mappable
from relayd.relay.monitor import KafkaMonitor, Monitor, Observation
from relayd.relay.state import RelayState
from relayd.retention.pruner import Pruner
from relayd.settings.model import Settings

log = structlog.get_logger()

STUCK = 60.0  # seconds without a turn of the loop


class Relay:
    def __init__(self, state: RelayState) -> None:
        self._state = state
        self._monitor = Monitor(state, any_due)

    def threads(self) -> dict[str, Callable[[], None]]:
        """By name. Only the last ever returns."""
        state, monitor, kafka = self._state, self._monitor, KafkaMonitor(self._state)
        return {
            "monitor": monitor.run,
            "kafka monitor": kafka.run,
            "status writer": StatusWriter(state, monitor).run,
            "dead-letter counter": DeadLetterCounter(state, monitor).run,
            "pruner": Pruner(state, monitor).run,
            "relay": Supervisor(state, monitor, kafka).run,
        }

    def health(self) -> str | None:
        turned_at = self._state.turned_at
        return "the loop is stuck" if turned_at and time.monotonic() - turned_at > STUCK else None

    def readiness(self) -> str | None:
        state = self._state
        problems = {
            "stopping": state.stopping.is_set(),
            f"halted: {state.halted}": state.halted,
            "Kafka is not reachable": not state.kafka_up,
            "Postgres is not reachable": not state.postgres_up,
            state.role: state.role not in ("streaming", "standing by"),
        }
        return next((problem for problem, found in problems.items() if found), None)

    def reload(self) -> None:
        state = self._state
        try:
            new = state.load()
            if _sources(new) != _sources(state.settings):
                raise ConfigError(
                    "outboxes: adding, removing or renaming an outbox or its source takes a restart."
                )
            if isinstance(observation := self._monitor.latest, Observation):
                require_mappable(new, observation.catalog)
        except ConfigError as fault:
            state.metrics.errors[Reason.RELOAD] += 1
            log.error("reload refused; the old routes stay", problems=fault.problems)
            return
        state.adopt(new, routes=True)
        unapplied = [name for name, value in new if value != getattr(state.settings, name)]
        log.info("routes reloaded", **({"needs_restart": unapplied} if unapplied else {}))

    def stop(self) -> None:
        state = self._state
        state.stopping.set()
        state.wakeup.set()
        deadline = time.monotonic() + state.settings.shutdown_timeout
        # Outside a session nothing is in flight, and set-up is safe to stop anywhere.
        while state.turned_at and time.monotonic() < deadline:
            time.sleep(0.01)
        if state.turned_at or state.pending:
            log.warning("stopped before everything was delivered; the next start sends the rest")
        else:
            log.info("stopped")


def _sources(settings: Settings) -> dict[str, tuple[str | None, str | None]]:
    return {name: (outbox.table, outbox.messages) for name, outbox in settings.outboxes.items()}
