"""Loopback TCP proxies that misbehave on request."""

import asyncio
import contextlib
import functools
import socket
import struct
import threading

from dev.processes import HOST, free_port

CHUNKS_IN_FLIGHT = 64


class _Link:
    """One client's connection. Each direction flows only while its event is set."""

    def __init__(self, client, requests, replies):
        self.writers = [client]
        self.requests, self.replies = asyncio.Event(), asyncio.Event()
        self.task = asyncio.current_task()
        self.let(requests, replies)

    def let(self, requests, replies):
        for gate, is_open in [(self.requests, requests), (self.replies, replies)]:
            gate.set() if is_open else gate.clear()

    def reset(self):
        for writer in self.writers:
            with contextlib.suppress(OSError):
                no_linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            writer.transport.abort()
        self.task.cancel()


class Proxy:
    """Forwards one of `ports` to each target port, adding `delay` seconds each way. Use it in a `with` block.

    If `tamper` is set, it is called as `tamper(link, is_request, chunk)` and returns the chunk to pass on.
    """

    def __init__(self, *target_ports, delay=0.0):
        self.target_ports = target_ports
        self.delay = delay
        self.ports = [free_port() for _ in target_ports]
        self.port = self.ports[0]
        self.tamper = None
        self._links = set()
        self._flow = (True, True)
        self._refusing = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listeners = [
            self._await(asyncio.start_server(functools.partial(self._serve, index), HOST, port, limit=2**18))
            for index, port in enumerate(self.ports)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def reset(self):
        """Break every open connection, as a firewall that forgot them would."""
        self._each_link(_Link.reset)

    def refuse(self):
        """Break every connection, and each new one, until `heal`."""
        self._refusing = True
        self.reset()

    def black_hole(self):
        """Pass nothing either way, not even a close. What was held arrives late, after `heal`."""
        self._let(requests=False, replies=False)

    def strand(self):
        """Silence the connections that are open now. New ones work."""
        self._each_link(lambda link: link.let(requests=False, replies=False))

    def withhold_replies(self):
        """Let the server receive and act, while the client hears nothing until `heal`."""
        self._let(requests=True, replies=False)

    def heal(self):
        self._refusing = False
        self._let(requests=True, replies=True)

    def close(self):
        async def finish():
            for listener in self._listeners:
                listener.close()
            for link in list(self._links):
                link.reset()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        self._refusing = True
        self._await(finish())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _await(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _each_link(self, action):
        async def visit():
            for link in list(self._links):
                action(link)

        self._await(visit())

    def _let(self, requests, replies):
        self._flow = (requests, replies)
        self._each_link(lambda link: link.let(requests, replies))

    async def _serve(self, index, client_reader, client):
        link = _Link(client, *self._flow)
        self._links.add(link)
        pumps = []
        try:
            if not self._refusing:
                server_reader, server = await asyncio.open_connection(
                    HOST, self.target_ports[index], limit=2**18
                )
                link.writers.append(server)
                requests, replies = self._streams(client_reader, server_reader)
                upward, downward = asyncio.Queue(CHUNKS_IN_FLIGHT), asyncio.Queue(CHUNKS_IN_FLIGHT)
                jobs = [
                    _write(upward, link.requests, server),
                    _write(downward, link.replies, client),
                    self._read(requests, upward, link, is_request=True),
                    self._read(replies, downward, link, is_request=False),
                ]
                pumps = [asyncio.create_task(job) for job in jobs]
                await asyncio.wait(pumps[:2], return_when=asyncio.FIRST_COMPLETED)
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            self._links.discard(link)
            for pump in pumps:
                pump.cancel()
            for writer in link.writers:
                writer.close()

    def _streams(self, client, server):
        """What to send to the server and to the client, as two asynchronous iterators of bytes."""
        return _chunks(client), _chunks(server)

    async def _read(self, chunks, queue, link, is_request):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            async for chunk in chunks:
                if tamper := self.tamper:
                    chunk = tamper(link, is_request, chunk)
                await queue.put((self._loop.time() + self.delay, chunk))
        await queue.put((0, b""))


async def _chunks(reader):
    while chunk := await reader.read(2**18):
        yield chunk


async def _write(queue, gate, writer):
    with contextlib.suppress(OSError):
        while True:
            due, chunk = await queue.get()
            if (wait := due - asyncio.get_running_loop().time()) > 0:
                await asyncio.sleep(wait)
            await gate.wait()
            if not chunk:
                return
            writer.write(chunk)
            await writer.drain()


async def _frames(reader):
    while True:
        size = await reader.readexactly(4)
        yield size + await reader.readexactly(int.from_bytes(size))


class KafkaProxy(Proxy):
    """Stands before a cluster, and puts its own ports wherever the brokers advertise theirs.

    Clients that bootstrap from it therefore stay on it, while others use the same brokers undisturbed.
    Each chunk is one whole request or response.
    """

    def __init__(self, kafka, *, delay=0.0):
        super().__init__(*(broker.port for broker in kafka.brokers), delay=delay)
        self.bootstrap_servers = ",".join(f"{HOST}:{port}" for port in self.ports)

    def _streams(self, client, server):
        return _frames(client), self._readdressed(server)

    async def _readdressed(self, server):
        async for frame in _frames(server):
            for real, own in zip(self.target_ports, self.ports, strict=True):
                frame = frame.replace(HOST.encode() + real.to_bytes(4), HOST.encode() + own.to_bytes(4))
            yield frame
