"""The servers that every row shares, and the way a row takes turns between contenders."""

import itertools
import platform
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import psutil
from confluent_kafka import libversion

from dev import debezium, kafka
from dev.bench.backlog import Backlog, Shape
from dev.bench.contenders import BareLoop, Debezium, Relayd
from dev.bench.figures import BARE, DEFAULT, RELAYD, TUNED
from dev.postgres import Postgres

POSTGRES_SETTINGS = {
    "shared_buffers": "1GB",
    # No checkpoint falls inside a run.
    "max_wal_size": "32GB",
    "checkpoint_timeout": "1h",
}
KAFKA_PROPERTIES = {
    "auto.create.topics.enable": "false",
    "authorizer.class.name": "",
    # A run's records are gone before the kernel writes them out during the next.
    "log.segment.delete.delay.ms": 0,
    "log.initial.task.delay.ms": 0,
}


class Lab(ExitStack):
    """`postgres` and `kafka` are dev's servers, `directory` is for scratch files."""

    def __init__(self, *, only, runs, scale):
        super().__init__()
        self.only, self.runs, self.scale = only, runs, scale
        self._numbers = itertools.count(1)

    def start(self):
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="relayd-bench-")))
        self.postgres = self.enter_context(Postgres(settings=POSTGRES_SETTINGS, tls=True))
        self.kafka = self.enter_context(
            kafka.Kafka(properties=KAFKA_PROPERTIES, quick_start=False, secure=True)
        )
        self.admin = self.kafka.admin()
        self.relays = {RELAYD: Relayd(self), TUNED: Debezium(self, True), DEFAULT: Debezium(self, False)}
        self.relays[BARE] = BareLoop(self)
        self.warm = set()

    def name(self):
        """New each time, and legal for a database, slot or topic."""
        return f"bench{next(self._numbers)}"

    def size(self, count):
        """A row's size, shrunk or grown by SCALE."""
        return max(1, round(count * self.scale))

    def chosen(self, *contenders):
        return [name for name in contenders if name in self.only]

    def dsn(self, database, sslmode="disable"):
        return f"{self.postgres.dsn(database)}?sslmode={sslmode}"

    @contextmanager
    def database(self):
        """An autocommit connection to a new, empty database. `dsn(conn.info.dbname)` reaches it too."""
        name = self.name()
        self.postgres.sql(f"CREATE DATABASE {name}")
        with self.postgres.connect(name, sslmode="disable") as conn:
            yield conn
        self.postgres.sql(f"DROP DATABASE {name} WITH (FORCE)")

    @contextmanager
    def backlog(self, shape=None):
        with self.database() as conn:
            yield Backlog(conn, shape or Shape())

    def interleave(self, runners, runs=None):
        """Call each of `{name: function}` once a round, and return `{name: [what it returned, ...]}`."""
        results = {name: [] for name in runners}
        order = deque(runners)
        for _ in range(runs or self.runs):
            for name in order:
                results[name].append(runners[name]())
                print(f"  {name}: {_brief(results[name][-1])}", file=sys.stderr, flush=True)
            order.rotate(-1)  # so that none always follows the writing of the backlog
        return results

    def hardware(self):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return {
            "cpu": f"{psutil.cpu_count()} cores of {next(models, platform.machine())}",
            "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
            "system": f"{platform.system()} {platform.machine()}",
        }

    def versions(self):
        return {
            "Postgres": self.postgres.sql("SHOW server_version")[0][0].split()[0],
            "Kafka and Connect": kafka.VERSION,
            "Debezium": debezium.VERSION,
            "Debezium's Java": debezium.newest_java()[1],
            "Python": platform.python_version(),
            "psycopg": version("psycopg"),
            "librdkafka": libversion()[0],
        }


def commit():
    describe = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(describe, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()


def _brief(result):
    if isinstance(result, dict):
        return "  ".join(f"{name} {_brief(value)}" for name, value in result.items() if name != "digest")
    return f"{result:,.2f}" if isinstance(result, float) else result
