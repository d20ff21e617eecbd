"""The two kinds of run that most rows are made of: draining a backlog, and relaying live events."""

import functools
import gc
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from dev.bench.contenders import Job, reader_command
from dev.bench.figures import DEBEZIUM, DEFAULT, RELAYD, TUNED, BenchError, Figure, Target, pick
from dev.bench.topics import Topics, event_number
from dev.bench.watching import UNTIMED_SHARE, watch
from dev.processes import wait_until

AHEAD = Target(at_least=1, times=DEBEZIUM)
# Enough for the JIT to settle: Debezium's, or in relayd's case the broker's.
WARM_UP_EVENTS = 300_000
WARM_UP_PASSES = {RELAYD: 6, TUNED: 6, DEFAULT: 3}
# Many small requests take code, in the broker too, that a drain leaves cold.
LIVE_WARM_UP_PASSES = {RELAYD: 2, TUNED: 3}
LIVE_SECONDS, LIVE_UNTIMED_SECONDS = 3, 0.5


@contextmanager
def stage(lab, job, backlog):
    """A copy of the backlog's slot, and empty topics."""
    name = lab.name()
    names = [f"{name}.{topic}" for topic in job.topics]
    with backlog.slot(name) as slot, Topics(lab, names, job.partitions) as topics:
        yield slot, topics


def warm_up(lab, contenders):
    cold = [name for name in contenders if name in WARM_UP_PASSES and name not in lab.warm]
    if cold:
        with lab.backlog() as backlog:
            backlog.write(lab.size(WARM_UP_EVENTS), 10)
            for name in cold:
                passes = [drain(lab, name, Job(), backlog, check=False) for _ in range(WARM_UP_PASSES[name])]
                rates = "  ".join(f"{each['rate']:,.0f}" for each in passes)
                print(f"  warming up {name}: {rates}", file=sys.stderr, flush=True)
        lab.warm.update(cold)


def drain(lab, contender, job, backlog, *, expected=None, check=True, untimed=UNTIMED_SHARE):
    """One contender's run through a backlog. `expected` is the events that must arrive, if not all."""
    expected = expected or range(backlog.events)
    with (
        stage(lab, job, backlog) as (slot, topics),
        lab.relays[contender].running(job, backlog, slot) as relay,
    ):

        def servers():
            return {"walsender": backlog.walsender(slot), "broker": lab.kafka.brokers[0].server.pid}

        result = watch(topics.count, len(expected), relay, servers, untimed)
        return result | {"digest": topics.check(expected, values=job.same_values)} if check else result


def discard(lab, backlog, pause):
    with backlog.slot(lab.name()) as slot:
        command = reader_command("discard", lab, backlog, slot, events=backlog.events, pause=pause)
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if result is None:
        raise BenchError(f"{backlog.events} events were read too quickly to time: raise SCALE")
    return result


def drains(lab, contenders, job, backlog, *, also=None, runs=None):
    """Interleaved drains, which must all have made the same records. `also` adds other runners."""
    warm_up(lab, contenders)
    runners = {name: functools.partial(drain, lab, name, job, backlog) for name in contenders}
    results = lab.interleave(runners | (also or {}), runs)
    digests = pick(results, "digest")
    if len({digest for each in digests.values() for digest in each}) > 1:
        raise BenchError(f"the contenders' records differ in topic, partition, key or value: {digests}")
    return results


def race(lab, events, shape=None, job=None, per_transaction=100):
    """The figures of a row on which relayd only has to drain faster than tuned Debezium."""
    with lab.backlog(shape) as backlog:
        backlog.write(lab.size(events), per_transaction)
        job = job or Job()
        if lab.chosen(TUNED):  # this row may take code that the JIT has not seen
            warm_up(lab, [TUNED])
            drain(lab, TUNED, job, backlog, check=False)
        results = drains(lab, lab.chosen(RELAYD, TUNED), job, backlog)
    return [Figure("drain rate", "events/s", pick(results, "rate"), [AHEAD])]


def arrival(topics):
    try:
        wait_until(topics.count, "the first event", 60, 0.01)
    except TimeoutError as error:
        raise BenchError(error) from None


def first_event(backlog, topics):
    """Commit an event and wait for it, which shows that the relay is streaming."""
    backlog.write(1)
    arrival(topics)


def live(lab, contender, job, backlog, per_second):
    """Milliseconds from commit to consumer, with one event in each transaction."""
    untimed = round(per_second * LIVE_UNTIMED_SECONDS)
    events = untimed + per_second * LIVE_SECONDS
    backlog.forget()
    first = backlog.events
    with (
        stage(lab, job, backlog) as (slot, topics),
        lab.relays[contender].running(job, backlog, slot),
        topics.consumer() as consumer,
        ThreadPoolExecutor() as pool,
    ):
        first_event(backlog, topics)
        writing = pool.submit(backlog.write, events, 1, per_second=per_second)
        arrivals = _listen(consumer, 1 + events)
        writing.result()
    if sorted(event_number(message) for _, message in arrivals) != list(range(first, backlog.events)):
        raise BenchError(f"{contender} did not deliver each of {1 + events} events once")
    times = sorted((json.loads(message.value())["at"] / 1e6, arrived) for arrived, message in arrivals)
    times = times[1 + untimed :]
    if (written := len(times) / (times[-1][0] - times[0][0])) < per_second * 0.95:
        raise BenchError(f"the writer managed {written:.0f} events/s, not {per_second}")
    cuts = statistics.quantiles([(arrived - committed) * 1000 for committed, arrived in times], n=100)
    return {"p50": cuts[49], "p99": cuts[98]}


def _listen(consumer, events):
    arrivals = []
    gc.disable()  # a collection here would count as the relay's delay
    try:
        while len(arrivals) < events and (message := consumer.poll(30)) is not None:
            arrivals.append((time.time(), message))
    finally:
        gc.enable()
    return arrivals


def lives(lab, entries, per_second):
    """Interleaved live runs of `{name: (contender, job)}`."""
    warm_up(lab, entries)
    with lab.backlog() as backlog:
        for name, passes in LIVE_WARM_UP_PASSES.items():
            if name in entries and (name, "live") not in lab.warm:
                for _ in range(passes):
                    live(lab, *entries[name], backlog, 5000)
                lab.warm.add((name, "live"))
        return lab.interleave(
            {
                name: functools.partial(live, lab, *entry, backlog, per_second)
                for name, entry in entries.items()
            }
        )
