"""500-byte JSON events over 10,000 keys: drain, CPU, memory, latency, start and idle."""

import functools
import sys
import time
from contextlib import ExitStack

from dev.bench.contenders import Job
from dev.bench.figures import (
    BARE,
    DEBEZIUM,
    DEFAULT,
    DISCARD,
    LARGE_BATCHES,
    RELAYD,
    TUNED,
    Figure,
    Target,
    pick,
    row,
)
from dev.bench.runs import arrival, discard, drains, first_event, lives, stage, warm_up
from dev.bench.watching import cpu_seconds

headline = functools.partial(row, section="Headline")
PAUSES = (0.003, 0.008, 0.013, 0.02)
IDLE_SECONDS = 4


def _discarder(lab, backlog):
    """The discarding reader, with whichever pause suits this machine and backlog best."""
    if not lab.chosen(DISCARD):
        return {}
    rates = {pause: discard(lab, backlog, pause)["rate"] for pause in PAUSES}
    tried = "  ".join(f"{pause * 1000:g} ms {rate:,.0f}" for pause, rate in rates.items())
    print(f"  pauses for {DISCARD}: {tried}", file=sys.stderr, flush=True)
    return {DISCARD: functools.partial(discard, lab, backlog, max(rates, key=rates.get))}


def _drain(lab, events, per_transaction, target):
    with lab.backlog() as backlog:
        backlog.write(lab.size(events), per_transaction)
        contenders = lab.chosen(RELAYD, TUNED, DEFAULT)
        results = drains(lab, contenders, Job(), backlog, also=_discarder(lab, backlog))
    small = [Target(at_most=1 / 8, times=DEBEZIUM), Target(at_most=100)]
    return [
        Figure("drain rate", "events/s", pick(results, "rate"), [target]),
        Figure("relay CPU per event", "µs", pick(results, "cpu"), [Target(at_most=1 / 3, times=DEBEZIUM)]),
        Figure("resident memory", "MB", pick(results, "memory"), small),
    ]


@headline("drain-100", "Backlog of 1,000,000, 100 per transaction")
def drain_100(lab):
    return _drain(lab, 1_000_000, 100, Target(at_least=2, times=DEBEZIUM))


@headline("drain-1", "Backlog of 250,000, 1 per transaction")
def drain_1(lab):
    near_the_limit = Target(at_least=0.9, times=DISCARD)
    return _drain(lab, 250_000, 1, Target(at_least=2, times=DEBEZIUM, otherwise=near_the_limit))


def _latency(lab, per_second, batch):
    """Debezium holds a part-filled batch for a poll interval, so its best latency needs tiny batches."""
    entries = {name: (name, Job(live=True)) for name in lab.chosen(RELAYD, TUNED, DEFAULT)}
    if TUNED in entries:
        entries[LARGE_BATCHES] = entries[TUNED]
        entries[TUNED] = (TUNED, Job(live=True, connector={"max.batch.size": str(batch)}))
    if lab.chosen(DISCARD):
        entries[BARE] = (BARE, Job(live=True))
    results = lives(lab, entries, per_second)
    return [
        Figure("p50", "ms", pick(results, "p50"), [Target(at_most=1, times=DEBEZIUM)]),
        Figure("p99", "ms", pick(results, "p99"), [Target(at_most=0.5, times=DEBEZIUM)]),
    ]


@headline("latency-500", "Commit to consumer at 500/s")
def latency_500(lab):
    return _latency(lab, 500, batch=1)


@headline("latency-5000", "Commit to consumer at 5,000/s")
def latency_5000(lab):
    return _latency(lab, 5000, batch=4)


@headline("start", "New process, one event waiting")
def start(lab):
    job = Job(live=True)

    def once(contender):
        relay = lab.relays[contender]
        with stage(lab, job, backlog) as (slot, topics), ExitStack() as processes:
            if contender == RELAYD:
                running = relay.running(job, backlog, slot)
            else:
                launched = time.perf_counter()
                worker = processes.enter_context(relay.new_worker())
                running = relay.running_on(worker, job, backlog, slot, launched)
            launched = processes.enter_context(running).launched
            arrival(topics)
            return time.perf_counter() - launched

    with lab.backlog() as backlog:
        backlog.write(1)
        seconds = lab.interleave({name: functools.partial(once, name) for name in lab.chosen(RELAYD, TUNED)})
    return [Figure("start to first event", "s", seconds, [Target(at_most=1)])]


@headline("idle", "No events")
def idle(lab):
    """The contenders idle side by side, each on its own clock."""
    contenders, job, pids = lab.chosen(RELAYD, TUNED, DEFAULT), Job(live=True), {}
    warm_up(lab, contenders)
    shares = {name: [] for name in contenders}
    with lab.backlog() as backlog, ExitStack() as running:
        for name in contenders:
            slot, topics = running.enter_context(stage(lab, job, backlog))
            pids[name] = running.enter_context(lab.relays[name].running(job, backlog, slot)).pid
            first_event(backlog, topics)
        time.sleep(1)
        for _ in range(lab.runs):
            before = {name: cpu_seconds(pid) for name, pid in pids.items()}
            time.sleep(IDLE_SECONDS)
            for name, pid in pids.items():
                shares[name].append((cpu_seconds(pid) - before[name]) / IDLE_SECONDS * 100)
    return [Figure("idle CPU", "% of a core", shares, [Target(at_most=1)])]
