"""The Dockerfile's variables and health check, on a relay that runs without a container."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from dev.processes import HOST, free_port
from relayd.healthcheck import address_of
from relayd.settings.loading import load_settings
from tests.deploy.files import CHECKOUT

DOCKERFILE = (CHECKOUT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
VARIABLES = dict(
    re.findall(r"(RELAYD_\w+)=(\S+)", "".join(re.findall(r"^ENV .*\n", DOCKERFILE, re.MULTILINE)))
)


@pytest.mark.parametrize(
    ("text", "variables", "listen"),
    [
        ("", {}, "0.0.0.0:9465"),
        ("http:", {}, "0.0.0.0:9465"),
        ("http: {listen: '127.0.0.1:9465'}", {}, "127.0.0.1:9465"),
        ("", {"RELAYD_HTTP__LISTEN": "127.0.0.1:1"}, "127.0.0.1:1"),
        ("http: {listen: '127.0.0.1:2'}", {"RELAYD_HTTP__LISTEN": "127.0.0.1:1"}, "127.0.0.1:1"),
    ],
)
def test_the_image_listens_everywhere_unless_told_otherwise(tmp_path, monkeypatch, text, variables, listen):
    (tmp_path / "relayd.yaml").write_text(f"postgres: {{dsn: host=db}}\n{text}")
    monkeypatch.setattr(os, "environ", VARIABLES | variables)
    assert load_settings(tmp_path / "relayd.yaml", needs_kafka=False).http.listen == listen


@pytest.mark.skipif(sys.platform != "linux", reason="the image is Linux")
def test_the_health_check_probes_the_address_in_use(outbox, relayd, tmp_path):
    # -c beats RELAYD_CONFIG, which here only keeps the check away from the relays of other tests.
    relay = relayd(outbox, env=VARIABLES | {"RELAYD_CONFIG": str(tmp_path / "unused.yaml")})
    _, *arguments = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.MULTILINE)[1])

    def check():
        done = subprocess.run([sys.executable, *arguments], env=relay.env, capture_output=True, text=True)
        return done.returncode, done.stderr

    assert "RELAYD_HTTP__LISTEN" not in relay.env, "the relay would listen beyond loopback"
    relay.start()
    relay.configure({"http": {"listen": f"{HOST}:{free_port()}"}})
    assert check() == (0, "")
    relay.send(signal.SIGSTOP)
    assert check() == (1, f"The relay did not answer on {HOST}, port {relay.port}: timed out. See its log.\n")
    relay.kill()
    status, said = check()
    assert (status, said[:17]) == (1, "Found 0 addresses")


@pytest.mark.skipif(sys.byteorder != "little", reason="the examples are little-endian")
def test_every_interface_is_probed_on_loopback():
    assert address_of("00000000:24F9") == ("127.0.0.1", 9465)
    assert address_of("0200007F:0050") == ("127.0.0.2", 80)
    assert address_of("0" * 32 + ":24F9") == address_of("0" * 24 + "01000000:24F9") == ("::1", 9465)
