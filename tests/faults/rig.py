"""Writers, two relays that share a config, and a proxy before each server."""

import random
from contextlib import ExitStack

from dev.processes import free_port, wait_until
from dev.proxy import KafkaProxy, Proxy
from tests.faults.workload import GOOD, Workload
from tests.harness.relay import TRACEBACK, merged
from tests.harness.topics import is_settled

SENDER_TIMEOUT = STALL_TIMEOUT = 3
IMPATIENT = {"postgres": {"sender_timeout": SENDER_TIMEOUT}, "kafka": {"stall_timeout": STALL_TIMEOUT}}
PATIENCE = 180


class Rig:
    """`new_relay(database, config, kafka=...)` makes a Relay. The relays run while the `with` block does."""

    def __init__(self, database, kafka, new_relay, delivery, *, seed=0, rate=500, relays=2, config=None):
        self.database, self.kafka, self.delivery = database, kafka, delivery
        self.expected_halts = set()
        self.rng = random.Random(seed)
        self.workload = Workload(database, seed=seed, rate=rate)
        self.owned = ExitStack()
        # The DSN names two hosts. A standby takes whichever port the primary does not have.
        self.postgres_proxy = self.owned.enter_context(Proxy(database.postgres.port, free_port()))
        self.kafka_proxy = self.owned.enter_context(KafkaProxy(kafka))
        settings = {
            "delivery": delivery,
            "postgres": {"dsn": database.dsn_through(self.postgres_proxy)},
            "outboxes": {"default": {"routes": [{"when": {"type": GOOD}, "topic": database.topic}]}},
        }
        settings = merged(settings, IMPATIENT if config is None else config)
        self.relays = [new_relay(database, settings, kafka=self.kafka_proxy) for _ in range(relays)]

    def __enter__(self):
        with self.owned:
            self.kafka.create_topic(self.database.topic)
            for relay in self.relays:
                self.owned.callback(relay.spawn().kill)
            self.active()
            self.owned.enter_context(self.workload)
            self.owned = self.owned.pop_all()
        return self

    def __exit__(self, *_):
        self.owned.close()

    @property
    def postgres(self):
        return self.database.postgres

    def wait_for(self, condition, what, timeout=PATIENCE):
        """No relay may end by itself meanwhile."""

        def settled():
            for relay in self.relays:
                assert relay.running, f"a relay exited with {relay.process.returncode}: {relay.log_path}"
            return condition()

        return wait_until(settled, what, timeout, 0.15)

    def active(self):
        return self.wait_for(
            lambda: next((each for each in self.relays if each.active), None), "an active relay"
        )

    def others(self, relay):
        return [each for each in self.relays if each is not relay]

    def wait_all_ready(self):
        self.wait_for(lambda: all(each.get("/readyz")[0] == 200 for each in self.relays), "ready relays")

    def catch_up(self, timeout=PATIENCE):
        """Wait until the slot has passed all that is committed now."""
        position = self.database.wal_position()
        self.wait_for(lambda: self.database.confirmed() >= position, "the relays to catch up", timeout)

    def dead_letters(self):
        return self.database.value("SELECT count(*) FROM relayd.dead_letters")

    def retry(self, *arguments):
        """Exit status 1 only says that some letter still waits, perhaps behind another bad event."""
        done = self.relays[0].cli("dead-letters", "retry", *arguments, "--yes", expect=None)
        assert done.returncode in (0, 1), done.stderr

    def mend_dead_letters(self):
        """Ask for each bad event to be sent as the outbox now has it, with the queue behind it."""
        for (event_id,) in self.database.sql(
            "SELECT event_id FROM relayd.dead_letters WHERE cause <> 'held' ORDER BY id"
        ):
            payload = self.database.value("SELECT payload FROM outbox WHERE id = %s", [event_id])
            self.retry(event_id, "--set", f"type={GOOD}", "--set", f"payload={payload}")

    def finish(self):
        """Stop writing, let everything arrive, and judge it."""
        self.workload.__exit__()
        self.catch_up()

        def released():
            if self.dead_letters():
                self.mend_dead_letters()
            return not self.dead_letters()

        self.wait_for(released, "the dead letters to be released")
        # Kafka writes a transaction's markers just after it answers the commit, so a reader can lag a little.
        self.wait_for(lambda: is_settled(self.kafka, self.database.topic), "open Kafka transactions to end")
        return self.workload.verdict(self.kafka)

    def alarms(self):
        """Tracebacks and halts in the relays' logs. Only an operator's accident needs an operator."""
        lines = (line for relay in self.relays for line in relay.log.splitlines())
        alarming = (line for line in lines if TRACEBACK in line or '"event": "halted"' in line)
        return [line for line in alarming if not any(f'"{reason}"' in line for reason in self.expected_halts)]
