"""One request on its way through a front: its key, its deadline, its body and what to report of it."""

from __future__ import annotations

import asyncio
import io
import os
import re
import time
from typing import TYPE_CHECKING, Any

from starlette.types import Message, Receive, Scope, Send

from service.connection import PATIENCE_SECONDS, SLOWEST_BYTES_A_SECOND, Connection
from service.messages import Caller
from service.problems import Problem

if TYPE_CHECKING:
    from service.desk import Desk

RESERVATION_STEP = 256 << 10  # for a body of unknown length
GONE = 499  # never sent; nginx's name in logs and metrics for a caller who left

_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")


def request_id(headers: dict[bytes, bytes]) -> str:
    given = headers.get(b"x-request-id")
    return given.decode() if given and _REQUEST_ID.fullmatch(given) else os.urandom(12).hex()


class Exchange:
    def __init__(self, number: int, desk: Desk, scope: Scope, receive: Receive, send: Send) -> None:
        self.number = number  # the core knows the request by it
        self.desk = desk
        self.started = time.monotonic()
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.connection: Connection = scope["state"]["connection"]
        self.request_id = request_id(self.headers)
        # The parser allows any number of leading zeros, and `int` does not.
        self.length = int(self.headers.get(b"content-length", b"").lstrip(b"0") or 0)

        self.caller: Caller | None = None
        self.status = 0
        self.images = self.failed_images = 0
        self.stages: list[float] = []
        self.details: dict[str, Any] = {}  # for the log
        self.standing: Problem | None = None  # a refusal that needs no asking
        self.aborted: Problem | None = None

        self._receive, self._send = receive, send
        self._task = asyncio.current_task()
        self._timer: asyncio.TimerHandle | None = None
        self._body_wanted = False

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    @property
    def token(self) -> str | None:
        if (header := self.headers.get(b"authorization")) is None:
            return None
        scheme, _, token = header.decode("latin-1").partition(" ")
        if scheme.lower() != "bearer":
            raise Problem(401, "send the key as `Authorization: Bearer KEY`")
        return token.strip()

    @property
    def own_headers(self) -> list[tuple[bytes, bytes]]:
        """Those of every response."""
        return [(b"x-request-id", self.request_id.encode()), (b"x-content-type-options", b"nosniff")]

    def abort(self, status: int, detail: str) -> None:
        """Cancel whatever the request waits for, here or in the core."""
        if self._task and not self.aborted and not self.status:
            self.aborted = Problem(status, detail)
            self._task.cancel()

    def abort_after(self, seconds: float, status: int, detail: str) -> None:
        self.disarm()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.abort, status, detail)

    def disarm(self) -> None:
        if self._timer:
            self._timer.cancel()

    def check_length(self, limit: int, length: int = 0) -> None:
        if max(length, self.length) > limit:
            raise Problem(413, f"the body is larger than this route's limit of {limit:,} bytes; send less")

    async def read(self, limit: int) -> bytes:
        """The core has reserved the body's declared length. An undeclared one is reserved as it grows."""
        self.check_length(limit)
        self._body_wanted = True
        body, size, reserved, started = io.BytesIO(), 0, self.length, time.monotonic()
        while True:
            earned = size / SLOWEST_BYTES_A_SECOND - (time.monotonic() - started)
            self.abort_after(
                PATIENCE_SECONDS + min(earned, PATIENCE_SECONDS), 408, "the body came too slowly"
            )
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise Problem(GONE, "the caller left")
            size += len(message["body"])
            self.check_length(limit, size)
            body.write(message["body"])
            if size > reserved:
                more = size - reserved + RESERVATION_STEP * message["more_body"]
                await self.desk.reserve(self.number, more)
                reserved += more
            if not message["more_body"]:
                self.disarm()
                return body.getvalue()  # no copy, where joining the pieces would hold up the loop

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *self.own_headers]
            # A client that waits for leave to send its body will not send it now, and the parser expects it.
            if self.status == 408 or (b"expect" in self.headers and not self._body_wanted):
                message["headers"].append((b"connection", b"close"))
        await self._send(message)
        await self.connection.sent()  # until then the request counts against its tenant
