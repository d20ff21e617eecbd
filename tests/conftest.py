"""Fixtures for tests on real servers.

The shared servers start when a test first asks for them, serve every xdist worker, and stop with the run.
With USE_STACK=1 they are those of `make up`, and stay. A test that harms a server takes a private one.
"""

import functools
import os
import signal
import tempfile
import textwrap
import uuid
from contextlib import ExitStack

import pytest

from dev.kafka import Kafka
from dev.postgres import Postgres
from dev.stack import CHECKOUT_STACK, Stack
from relayd.errors import ConfigError
from relayd.settings.loading import load_settings
from tests.harness.database import Database
from tests.harness.relay import TRACEBACK, Relay, addresses, merged
from tests.harness.topics import read_topic

RUN_DIRECTORY = "TEST_RUN_STACK"
RELAYS = pytest.StashKey[list]()


def pytest_configure(config):
    config.addinivalue_line("markers", "core: also run on the oldest supported Postgres")
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-slow`")
    config.addinivalue_line("markers", "slow_in(delivery): `slow` in this mode only")
    if not hasattr(config, "workerinput"):
        # A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ[RUN_DIRECTORY] = tempfile.mkdtemp(prefix="relayd-tests-")
        config.add_cleanup(Stack(os.environ[RUN_DIRECTORY]).destroy)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("slow_in")) and item.callspec.params["delivery"] in mark.args:
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        result = yield
    finally:
        # Before any fixture is torn down, so that no relay sees its servers go.
        for relay in item.stash.get(RELAYS, []):
            relay.kill()
    for relay in item.stash.get(RELAYS, []):
        assert TRACEBACK not in relay.log, "relayd logged a traceback"
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for relay in item.stash.get(RELAYS, []):
            report.sections.append((f"end of {relay.log_path}", relay.log[-6000:]))
    return report


@pytest.fixture(scope="session")
def stack():
    return Stack(CHECKOUT_STACK if os.environ.get("USE_STACK") else os.environ[RUN_DIRECTORY])


@pytest.fixture(scope="session")
def postgres(stack):
    return stack.server("postgres", Postgres)


@pytest.fixture(scope="session")
def kafka(stack):
    """One broker that creates topics on first use, with three partitions."""
    return stack.server("kafka", Kafka)


@pytest.fixture(scope="session")
def strict_kafka(stack):
    """One broker that creates no topics by itself, with TLS and SASL listeners and ACLs."""
    properties = {"auto.create.topics.enable": "false"}
    return stack.server("strict-kafka", lambda: Kafka(secure=True, properties=properties))


@pytest.fixture
def own():
    """`own(Postgres())`, `own(Kafka(3))`, `own(Proxy(port))`: start it, and remove it after the test."""
    with ExitStack() as owned:
        yield owned.enter_context


@pytest.fixture
def name():
    """Unique to the test, and legal as a database, slot, role or topic prefix."""
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def database(postgres, name):
    """An empty database on the shared server."""
    database = Database(postgres, name).create()
    yield database
    database.drop()


@pytest.fixture
def outbox(database):
    """The test's database, with the default outbox table."""
    database.create_outbox()
    return database


@pytest.fixture
def private_outbox(own, name):
    """Like `outbox`, on a server (`.postgres`) that the test may stop or reconfigure."""
    database = Database(own(Postgres()), name).create()
    database.create_outbox()
    return database


@pytest.fixture
def read(kafka):
    """`read(topic, at_least=0)` gives the records on the shared broker."""
    return functools.partial(read_topic, kafka)


@pytest.fixture(params=["at_least_once", "exactly_once"])
def delivery(request):
    return request.param


@pytest.fixture
def relayd(request, tmp_path, own):
    """`relayd(database, config)` gives a Relay, not yet started, for that database and the shared broker.

    `kafka=` takes another cluster or a KafkaProxy. In a test that uses `delivery`, it runs in that mode.
    """
    relays = request.node.stash.setdefault(RELAYS, [])

    def make(database, config=None, *, kafka=None, **options):
        base = addresses(database, kafka or request.getfixturevalue("kafka"))
        if "delivery" in request.fixturenames:
            base["delivery"] = request.getfixturevalue("delivery")
        relays.append(Relay(tmp_path, merged(base, config or {}), **options))
        return relays[-1]

    yield make
    for relay in relays:
        relay.kill()


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("RELAYD_"):
            monkeypatch.delenv(name)


@pytest.fixture
def load(tmp_path):
    """The settings in a file with this text, which need not name Kafka."""

    def load(text):
        path = tmp_path / "relayd.yaml"
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return load_settings(path, needs_kafka=False)

    return load


@pytest.fixture
def faults(load, tmp_path):
    """The problems with a file that has this text, less its directory."""

    def faults(text):
        with pytest.raises(ConfigError) as raised:
            load(text)
        return [problem.replace(f"{tmp_path}/", "") for problem in raised.value.problems]

    return faults
