"""Where the connections of a flooding key wait, so that refusing them costs the cores almost nothing.

The event loop does not watch them. At each tick the next head on each is peeked at, and if its key's verdict
still stands, the request is refused and its body dropped in the kernel. Anything else is left unread for the
connection's own parser: the siding never lets a request in.
"""

from __future__ import annotations

import asyncio
import math
import selectors
import socket
import sys
import time
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING

import httptools

if TYPE_CHECKING:
    from service.connection import Connection
    from service.gate import Gate

TICK_SECONDS = 0.025
REFUSALS_A_CORE_SECOND = 1000  # past this the rest wait their turn in the kernel
IDLE_SECONDS = 10.0
PEEK_BYTES = 4096
DROP_BYTES = 1 << 20  # of one connection in one tick

# tcp(7): on Linux, MSG_TRUNC discards the bytes in place of copying them.
_DROP = socket.MSG_DONTWAIT | (socket.MSG_TRUNC if sys.platform == "linux" else 0)
_PEEK = socket.MSG_DONTWAIT | socket.MSG_PEEK
_UNUSUAL = frozenset({b"expect", b"transfer-encoding", b"upgrade"})


class Head:
    """A POST's line and headers, through the same parser as any other request's."""

    def __init__(self) -> None:
        self.target = b""
        self.headers: dict[bytes, bytes] = {}
        self._parser = httptools.HttpRequestParser(self)
        self._lasts = False

    @classmethod
    def plain(cls, text: bytes) -> Head | None:
        """None unless it is well formed, gives its body's length, and leaves the connection open."""
        head = cls()
        try:
            head._parser.feed_data(text)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return None
        finally:
            del head._parser  # they refer to each other
        return (
            head if head._lasts and text.startswith(b"POST /") and _UNUSUAL.isdisjoint(head.headers) else None
        )

    def on_url(self, target: bytes) -> None:
        self.target += target

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.rstrip(b" \t")

    def on_headers_complete(self) -> None:
        self._lasts = self._parser.get_http_version() == "1.1" and self._parser.should_keep_alive()


@dataclass(slots=True)
class _Parked:
    connection: Connection
    socket: socket.socket  # borrows the transport's descriptor
    since: float  # its last request
    attended: float  # its last turn
    owed: int = 0  # bytes of a refused request that are still to be dropped


class Siding:
    def __init__(self, gate: Gate, cores: float, max_body_bytes: int) -> None:
        self._gate = gate
        self._max_body_bytes = max_body_bytes
        self._a_tick = math.ceil(REFUSALS_A_CORE_SECOND * cores * TICK_SECONDS)
        self._selector = selectors.DefaultSelector()
        self._parked: dict[Connection, _Parked] = {}
        self._occupied = asyncio.Event()
        self._sink = bytearray(DROP_BYTES)

    def offer(self, connection: Connection, authorization: bytes | None) -> bool:
        """Take a connection that is between requests, if the key of its last is flooding."""
        if not self._gate.refusals.flooding(authorization, now := time.monotonic()):
            return False
        borrowed = socket.socket(fileno=connection.transport.get_extra_info("socket").fileno())
        parked = self._parked[connection] = _Parked(connection, borrowed, since=now, attended=now)
        self._selector.register(borrowed, selectors.EVENT_READ, parked)
        self._occupied.set()
        return True

    def remove(self, connection: Connection) -> None:
        if parked := self._parked.pop(connection, None):
            self._selector.unregister(parked.socket)
            parked.socket.detach()

    def close(self) -> None:
        for connection in [*self._parked]:
            self.remove(connection)
        self._selector.close()

    async def run(self) -> None:
        now = swept = time.monotonic()
        while await self._occupied.wait():
            await asyncio.sleep(now + TICK_SECONDS - time.monotonic())
            now = time.monotonic()
            # The kernel lists busy connections in the same order each time, which would starve the last.
            ready = sorted((key.data for key, _ in self._selector.select(0)), key=attrgetter("attended"))
            for parked in self._attend(ready[: self._a_tick]):
                # One at a time: once a verdict has lapsed, the first new refusal renews it for the rest.
                if self._parked.get(parked.connection) is parked and self._attend([parked]):
                    self._hand_back(parked)
                    await asyncio.sleep(0)
            if now > swept + 1:
                swept = now
                for parked in [p for p in self._parked.values() if now > p.since + IDLE_SECONDS]:
                    self._hand_back(parked)
            if not self._parked:
                self._occupied.clear()

    def _attend(self, turn: list[_Parked]) -> list[_Parked]:
        """Returns those that cannot stay. Each step is taken for all in a row, while its code is in cache."""
        now = time.monotonic()
        peeked = [(parked, _peek(parked, now)) for parked in turn if not parked.owed]
        answers = [(parked, self._refusal(parked, text, now)) for parked, text in peeked]
        for parked, answer in answers:
            if answer:
                parked.connection.transport.write(answer)
        for parked in turn:
            parked.attended = now
        return [parked for parked in turn if not (parked.owed and self._drop(parked))]

    def _refusal(self, parked: _Parked, peeked: bytes, now: float) -> bytes | None:
        if (end := peeked.find(b"\r\n\r\n") + 4) < 4 or not (head := Head.plain(peeked[:end])):
            return None
        if (length := int(head.headers.get(b"content-length", 0))) > self._max_body_bytes:
            return None
        if answer := self._gate.refuse_again(parked.connection, head.target, head.headers, now):
            parked.since, parked.owed = now, end + length
        return answer

    def _drop(self, parked: _Parked) -> bool:
        """Whether the client is still there."""
        try:
            dropped = parked.socket.recv_into(self._sink, min(parked.owed, DROP_BYTES), _DROP)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        parked.owed -= dropped
        return dropped > 0

    def _hand_back(self, parked: _Parked) -> None:
        self.remove(parked.connection)
        if parked.owed:  # the rest of the body came too slowly, or never will
            parked.connection.transport.close()
        else:
            parked.connection.await_request()


def _peek(parked: _Parked, now: float) -> bytes:
    """The start of its next request, or nothing if the connection has to go back."""
    connection, transport = parked.connection, parked.connection.transport
    # A client that leaves its answers unread goes back before writing pauses, so that `sent` times it.
    if transport.is_closing() or transport.get_write_buffer_size() or now >= connection.deadline:
        return b""
    try:
        return parked.socket.recv(PEEK_BYTES, _PEEK)
    except OSError:
        return b""
