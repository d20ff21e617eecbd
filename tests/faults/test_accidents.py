"""Every accident, in both delivery modes, under load and with pruning on."""

import pytest

from dev.postgres import Postgres
from tests.faults import accidents
from tests.faults.rig import IMPATIENT, Rig
from tests.harness.database import Database
from tests.harness.relay import merged

pytestmark = pytest.mark.timeout(900)  # each step has its own deadline


@pytest.fixture
def rig(own, name, kafka, relayd, delivery):
    database = Database(own(Postgres()), name).create()
    database.sql(accidents.TABLES)
    with Rig(database, kafka, relayd, delivery, rate=200, config=merged(IMPATIENT, accidents.PRUNING)) as rig:
        rig.wait_all_ready()
        rig.wait_for(lambda: rig.active().metric("relayd_rows_pruned_total"), "pruning to begin")
        yield rig


@pytest.mark.parametrize("last", accidents.FINAL)
@pytest.mark.slow_in("exactly_once")
def test_each_event_is_in_kafka_or_the_relays_halt_and_its_row_stays(rig, delivery, last):
    if last is accidents.restore_snapshot:
        for accident in accidents.REPAIRABLE:
            accident(rig)
            rig.catch_up()
        verdict = rig.finish()
        assert verdict.breaches(delivery) == {}, str(verdict)
        rig.workload.__enter__()
    last(rig)
    assert rig.alarms() == []
