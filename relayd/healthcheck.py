"""The image's health check: `python -m relayd.healthcheck` exits 0 if this container's relay answers /healthz.

It asks Linux where the relay listens. The settings could say otherwise: the relay may have been given another file
with -c, or the file may have changed since it started.
"""

import http.client
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

_LISTENING = "0A"


def _is_our_relay(process: Path) -> bool:
    """A container that shares the host's processes can see other relays too."""
    arguments = (process / "cmdline").read_bytes().split(b"\0")
    if b"run" not in arguments or b"relayd" not in map(os.path.basename, arguments):
        return False
    config = os.environb.get(b"RELAYD_CONFIG")
    return not config or b"RELAYD_CONFIG=" + config in (process / "environ").read_bytes().split(b"\0")


def address_of(local: str) -> tuple[str, int]:
    """Where to reach an address of /proc/net/tcp, which prints each 32 bits of a host as a hexadecimal number."""
    digits, port = local.split(":")
    words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
    host = ip_address(b"".join(words))
    loopback = "127.0.0.1" if host.version == 4 else "::1"
    return loopback if host.is_unspecified else str(host), int(port, 16)


def _listening(process: Path) -> Iterator[tuple[str, int]]:
    files = set()
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):  # closed since
            files.add(os.readlink(descriptor))
    for table in (process / "net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == _LISTENING and f"socket:[{fields[9]}]" in files:
                yield address_of(fields[1])


def problem() -> str | None:
    addresses: set[tuple[str, int]] = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended, or is another user's.
            if _is_our_relay(process):
                addresses.update(_listening(process))
    if len(addresses) != 1:
        return f"Found {len(addresses)} addresses on which `relayd run` listens; needed one. See the relay's log."
    ((host, port),) = addresses
    probe = http.client.HTTPConnection(host, port, timeout=4)
    try:
        probe.request("GET", "/healthz")
        response = probe.getresponse()
        return None if response.status == 200 else response.read().decode().strip() or response.reason
    except (OSError, http.client.HTTPException) as error:
        return f"The relay did not answer on {host}, port {port}: {error}. See its log."


if __name__ == "__main__":
    sys.exit(problem())
