"""Every fault, in both delivery modes, under load. One rig serves a group of faults."""

import time

import pytest

from dev.kafka import Kafka
from tests.faults import faults
from tests.faults.rig import Rig

pytestmark = pytest.mark.timeout(900)  # each fault has its own deadline


@pytest.fixture
def survive(relayd, delivery):
    def survive(database, kafka, plan):
        with Rig(database, kafka, relayd, delivery, seed=1) as rig:
            for fault in plan:
                print(time.strftime("%T"), fault.__name__)
                fault(rig)
                rig.catch_up()
            verdict = rig.finish()
        assert verdict.committed > 0
        assert verdict.breaches(delivery) == {}, str(verdict)
        assert rig.alarms() == []

    return survive


@pytest.mark.slow_in("exactly_once")
def test_relay_faults(survive, private_outbox, kafka):
    survive(private_outbox, kafka, faults.RELAY)


@pytest.mark.slow_in("at_least_once")
def test_network_faults(survive, private_outbox, kafka):
    survive(private_outbox, kafka, [*faults.NETWORK, faults.refuse_first_batch])


@pytest.mark.core
@pytest.mark.slow_in("at_least_once")
def test_postgres_faults(survive, private_outbox, kafka):
    survive(
        private_outbox, kafka, [faults.terminate_walsender, faults.restart_postgres, faults.crash_postgres]
    )


@pytest.mark.slow_in("exactly_once")
def test_failover_and_back(survive, private_outbox, kafka):
    if private_outbox.postgres.version < 17:
        pytest.skip("slots survive a failover from Postgres 17")
    plan = [faults.write_bad_event, faults.promote_standby, faults.kill_relay, faults.promote_standby]
    survive(private_outbox, kafka, plan)


@pytest.mark.slow_in("at_least_once")
def test_a_lone_broker_is_killed(survive, outbox, own):
    survive(outbox, own(Kafka()), [faults.kill_leader, faults.kafka_outage])


@pytest.mark.slow
def test_a_cluster_loses_a_leader(survive, outbox, own):
    survive(outbox, own(Kafka(3)), [faults.kill_leader])


@pytest.mark.slow_in("at_least_once")
def test_faults_while_keys_are_held_and_released(survive, private_outbox, kafka):
    def release_and(fault):
        def strike(rig):
            faults.release_dead_letters(rig)
            fault(rig)

        return strike

    bad = faults.write_bad_event
    plan = [bad, faults.kill_relay, faults.write_oversized_event, faults.crash_postgres]
    plan += [faults.retry_without_mending, faults.pause_relay]
    plan += [
        release_and(faults.kill_relay_before_commit_is_answered),
        bad,
        release_and(faults.crash_postgres),
    ]
    survive(private_outbox, kafka, plan)
