"""The read-only HTTP endpoints. No client can take more than a small share of the process."""

import io
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, TypeAlias

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from relayd.errors import NeedsOperator, Reason
from relayd.telemetry.metrics import Metrics

Probe: TypeAlias = Callable[[], str | None]  # what is wrong, if anything

MAX_CONNECTIONS = 64
MAX_REQUEST = 32 << 10  # bytes of request line and headers


class HttpServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    block_on_close = False
    request_queue_size = 512

    def __init__(self, listen: str, metrics: Metrics, health: Probe, readiness: Probe) -> None:
        self.probes = {"/healthz": health, "/readyz": readiness}
        self._registry = CollectorRegistry()
        self._registry.register(metrics)
        ProcessCollector(registry=self._registry)
        self._rendering = threading.Lock()
        self._rendered = (0.0, b"")  # start time, and the text
        self._connections: dict[socket.socket, None] = {}  # oldest first
        host, _, port = listen.rpartition(":")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host.strip("[]"), int(port)), _Handler)
        except OSError as error:
            raise NeedsOperator(
                Reason.LISTEN,
                f"http.listen: cannot listen on {listen} ({error.strerror}). Choose another address.",
            ) from None
        threading.Thread(target=self.serve_forever, args=(3600,), name="http", daemon=True).start()

    def render(self) -> bytes:
        """Scrapes that wait together share one rendering, so they cannot pile up."""
        asked_at = time.monotonic()
        with self._rendering:
            if self._rendered[0] < asked_at:
                started = time.thread_time()
                self._rendered = time.monotonic(), generate_latest(self._registry)
                # Limits a flood of scrapes to a fifth of the CPU time.
                time.sleep(min(4 * (time.thread_time() - started), 0.1))
            return self._rendered[1]

    def process_request(self, request: Any, client_address: Any) -> None:
        # At the limit, close the oldest connection, so that idle clients cannot lock out the probes.
        for oldest in list(self._connections)[: -MAX_CONNECTIONS + 1]:
            self._connections.pop(oldest, None)
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._connections[request] = None
        super().process_request(request, client_address)
        time.sleep(0.002)

    def shutdown_request(self, request: Any) -> None:
        self._connections.pop(request, None)
        super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    timeout = 10

    def handle(self) -> None:
        with suppress(OSError):  # the client went away
            head = b""
            while not head.endswith((b"\n\r\n", b"\n\n")):
                if len(head) >= MAX_REQUEST or head.count(b"\n") > 100:
                    self.wfile.write(b"HTTP/1.0 431 Request Header Fields Too Large\r\n\r\n")
                    return
                if not (line := self.rfile.readline(MAX_REQUEST - len(head))):
                    return
                head += line
            self.rfile.close()
            self.rfile = io.BytesIO(head)  # the parser would accept over 6 MB, which is slow to parse
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        status, body, content_type = 404, b"Try /metrics, /healthz or /readyz.\n", "text/plain"
        if path == "/metrics":
            status, body, content_type = 200, self.server.render(), "text/plain; version=0.0.4"
        elif probe := self.server.probes.get(path):
            problem = probe()
            status, body = 503 if problem else 200, f"{problem or 'ok'}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass
