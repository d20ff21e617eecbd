"""Reading the outbox table itself: a backfill of all its rows, and then `verify` of them against the topic."""

import compileall
import functools
import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import relayd
from dev.bench.backlog import KEYS
from dev.bench.contenders import RELAYD_PROGRAM, Job
from dev.bench.figures import RELAYD, BenchError, Figure, Target, pick, row
from dev.bench.runs import stage, warm_up
from dev.bench.watching import peak_resident_mb, watch
from dev.processes import wait_until

PAYLOADS = 1000
FAST, SMALL = [Target(at_least=100_000)], [Target(at_most=300)]


def _fill(backlog, rows):
    """The usual events, all older than the slot. Making each payload afresh would take longer than the runs."""
    conn = backlog.conn
    conn.execute("SELECT pg_drop_replication_slot(%s)", [backlog.database])
    backlog.write(PAYLOADS, PAYLOADS)
    conn.execute(f"""
        CREATE TABLE payloads AS SELECT row_number() OVER () - 1 AS k, payload FROM outbox;
        TRUNCATE outbox;
        ALTER TABLE outbox DROP CONSTRAINT outbox_pkey;
        INSERT INTO outbox
        SELECT lpad(to_hex(n), 32, '0')::uuid, 'Order', 'order-' || n % {KEYS}, 'OrderPlaced', payload
        FROM (SELECT generate_series(0, {rows - 1}) AS n) numbers LEFT JOIN payloads ON k = n % {PAYLOADS};
        SET maintenance_work_mem = '512MB';
        ALTER TABLE outbox ADD PRIMARY KEY (id)""")
    conn.execute("ANALYZE outbox")
    conn.execute("CHECKPOINT")
    conn.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [backlog.database])


def _verify(lab, slot, rows):
    """Timed from launch to exit."""
    command = [RELAYD_PROGRAM, "verify", "--json", "-c", lab.directory / f"{slot}.yaml"]
    began, memory = time.perf_counter(), 0
    with subprocess.Popen(
        command, env=lab.relays[RELAYD].env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None:
            with suppress(TypeError):  # it has just ended, and has no memory left to report
                memory = peak_resident_mb(process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.01)
        took = time.perf_counter() - began
        printed, logged = process.communicate()
    counts = json.loads(printed)["counts"] if printed else {}
    if process.returncode or counts["delivered"] != rows or counts["repeated"]:
        raise BenchError(f"verify did not find each of {rows} rows once: {counts}\n{logged}")
    return {"verify rate": rows / took, "verify memory": memory}


def _run(lab, backlog, rows):
    with stage(lab, Job(), backlog) as (slot, topics):
        outbox = {
            "existing_rows": "publish",
            "order_by": "id",
            "routes": [{"topic": slot + ".{aggregatetype}"}],
        }
        with lab.relays[RELAYD].running(
            Job(settings={"outboxes": {"default": outbox}}), backlog, slot
        ) as relay:
            result = watch(topics.count, rows, relay)
            done = "SELECT NOT backfill FROM relayd.outboxes WHERE slot = %s"
            wait_until(lambda: backlog.conn.execute(done, [slot]).fetchone()[0], "the backfill's end")
        return result | _verify(lab, slot, rows)


def _measure(lab, rows, runs=None):
    compileall.compile_dir(Path(relayd.__file__).parent, quiet=1)  # as an installed package is
    warm_up(lab, [RELAYD])
    with lab.backlog() as backlog:
        _fill(backlog, rows)
        results = lab.interleave({RELAYD: functools.partial(_run, lab, backlog, rows)}, runs)
    return [
        Figure("backfill rate", "rows/s", pick(results, "rate"), FAST),
        Figure("backfill peak memory", "MB", pick(results, "memory"), SMALL),
        Figure("verify rate, start-up included", "rows/s", pick(results, "verify rate"), FAST),
        Figure("verify peak memory", "MB", pick(results, "verify memory"), SMALL),
    ]


@row("table-small", "Backfill and verify of 100,000 rows", section="Operations")
def small(lab):
    return _measure(lab, lab.size(100_000))


@row("table-large", "Backfill and verify of 10,000,000 rows, one run", section="Operations")
def large(lab):
    return _measure(lab, lab.size(10_000_000), runs=1)
