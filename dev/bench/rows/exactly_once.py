"""What `delivery: exactly_once` costs. The consumer reads only committed records."""

import functools

from dev.bench.contenders import Job
from dev.bench.figures import RELAYD, Figure, Target, pick, row
from dev.bench.runs import drain, drains, lives

exactly_once = functools.partial(row, section="Exactly-once")
JOB = Job(settings={"delivery": "exactly_once"})
PLAIN = "at least once"


@exactly_once("exactly-once-drain", "Backlog, 100 events per transaction")
def exactly_once_drain(lab):
    with lab.backlog() as backlog:
        backlog.write(lab.size(400_000))
        for _ in range(3):  # the broker's code for transactions is still cold
            drain(lab, RELAYD, JOB, backlog, check=False)
        results = drains(
            lab, [RELAYD], JOB, backlog, also={PLAIN: lambda: drain(lab, RELAYD, Job(), backlog)}
        )
    return [Figure("drain rate", "events/s", pick(results, "rate"), [Target(at_least=0.85, times=PLAIN)])]


@exactly_once("exactly-once-latency", "Commit to consumer at 500/s")
def exactly_once_latency(lab):
    results = lives(lab, {RELAYD: (RELAYD, JOB)}, 500)
    return [
        Figure("p50", "ms", pick(results, "p50")),
        Figure("p99", "ms", pick(results, "p99"), [Target(at_most=50)]),
    ]
