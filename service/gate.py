"""The middleware around every route: errors become problem details, and each request is reported once."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from service.exchange import GONE, Exchange, request_id
from service.messages import STAGES, Report
from service.problems import Problem, problem_for
from service.refusals import Refusals, Repeat

if TYPE_CHECKING:
    from service.connection import Connection
    from service.desk import Desk

Event = dict[str, Any]
Observer = Callable[[Event, dict[bytes, bytes]], None]  # also given the request's headers

UNLOGGED = frozenset({"healthz", "readyz", "metrics", "v2_live", "v2_ready", "activity", "console"})
CHANGE_ACCESS = frozenset({"revoke_key", "put_tenant", "set_quotas", "purge_tenant"})


class Gate:
    def __init__(self, app: ASGIApp, desk: Desk, cores: float, observers: list[Observer]) -> None:
        self._app = app
        self._desk = desk
        self._observers = observers
        self.refusals = Refusals(cores)
        self._numbers = itertools.count()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(next(self._numbers), self._desk, scope, receive, send)
        scope["state"]["exchange"] = exchange
        authorization = exchange.headers.get(b"authorization")
        if verdict := self.refusals.standing(authorization, exchange.started):
            exchange.standing = verdict.problem
        try:
            await self._app(scope, receive, exchange.send)
            return
        except asyncio.CancelledError:
            if (problem := exchange.aborted) is None:
                exchange.status = 503
                raise
        except Exception as error:
            problem = problem_for(error)
        finally:
            # It refers to the scope. A request that has waited would outlive all but a full collection.
            del scope["state"]["exchange"]
            exchange.disarm()
            exchange.connection.on_lost = None
            if exchange.status:
                self._report(scope, exchange)
        if exchange.status:
            return
        _note_refusal(exchange, problem)
        self._report(scope, exchange)
        if problem.status == GONE:
            return
        response = _response(problem, scope["path"], exchange.request_id)
        if problem.status in (429, 503):
            self.refusals.count(authorization, problem, scope.get("route"), now := time.monotonic())
            if hold := self.refusals.hold(now, repeated=problem is exchange.standing):
                exchange.connection.ignore_body()
                await asyncio.sleep(hold)
        await response(scope, receive, exchange.send)

    def refuse_again(
        self, connection: Connection, target: bytes, headers: dict[bytes, bytes], now: float
    ) -> bytes | None:
        """For the siding: the answer to a POST whose key's verdict stands, reported like any other."""
        authorization, path = headers.get(b"authorization"), target.partition(b"?")[0].decode("latin-1")
        if (verdict := self.refusals.standing(authorization, now)) is None or "%" in path:
            return None
        for route in verdict.routes.values():
            if match := route.path_regex.match(path):
                id = request_id(headers)
                if (repeat := verdict.repeats.get(key := (route.path, len(id)))) is None:
                    repeat = verdict.repeats[key] = self._repeat(connection, route, verdict.problem, len(id))
                event = repeat.event and repeat.event | {"request_id": id, "domain": match["domain"][:128]}
                self._publish(next(self._numbers), repeat.report, event, headers)
                self.refusals.count(authorization, verdict.problem, route, now)
                return repeat.text.replace(repeat.blank, id.encode())
        return None

    def _repeat(self, connection: Connection, route: Any, problem: Problem, id_length: int) -> Repeat:
        scope = {"headers": (), "state": {"connection": connection}, "route": route}
        exchange = Exchange(-1, self._desk, scope, _unused, _unused)
        exchange.request_id = "#" * id_length  # no verdict's words hold one
        _note_refusal(exchange, problem)
        response = _response(problem, route.path, exchange.request_id)
        headers = *connection.server_state.default_headers, *response.raw_headers, *exchange.own_headers
        lines = [STATUS_LINE[problem.status], *(b"%s: %s\r\n" % header for header in headers), b"\r\n"]
        text = b"".join([*lines, response.body])
        return Repeat(text, exchange.request_id.encode(), *self._account(scope, exchange))

    def _report(self, scope: Scope, exchange: Exchange) -> None:
        report, event = self._account(scope, exchange)
        if report.route in CHANGE_ACCESS and report.status < 300:
            self.refusals.forget()
        self._publish(exchange.number, report, event, exchange.headers)

    def _publish(self, number: int, report: Report, event: Event | None, headers: dict[bytes, bytes]) -> None:
        self._desk.finish(number, report)
        if event:
            for observer in self._observers:
                observer(event, headers)

    def _account(self, scope: Scope, exchange: Exchange) -> tuple[Report, Event | None]:
        """How a request ended: for the core, and for the observers if it concerns them."""
        route = scope["route"].name if "route" in scope else "other"
        for_answers = "classify" in getattr(scope.get("route"), "tags", ())
        seconds = time.monotonic() - exchange.started
        status, images, failed = exchange.status, exchange.images, exchange.failed_images
        tenant, key_id = exchange.caller or (None, None)
        report = Report(route, tenant, status, images, failed, seconds, (*exchange.stages,), for_answers)
        if not self._observers or (route in UNLOGGED and status in (200, 304)):
            return report, None
        event = {
            "level": "info",
            "event": "usage",
            "request_id": exchange.request_id,
            "route": route,
            "status": status,
            "tenant": tenant,
            "key_id": key_id,
            "images": images,
            "failed_images": failed,
            **exchange.details,
            "ms": round(1000 * seconds, 2),
        }
        for stage, spent in zip(STAGES, exchange.stages, strict=False):
            event[f"{stage}_ms"] = round(1000 * spent, 2)
        return report, event


def _note_refusal(exchange: Exchange, problem: Problem) -> None:
    exchange.status, exchange.images = problem.status, 0
    exchange.caller = exchange.caller or problem.caller
    exchange.details["error"] = problem.detail


async def _unused(_: Message | None = None) -> NoReturn:
    raise RuntimeError("the siding reads and writes for itself")


def _response(problem: Problem, path: str, id: str) -> Response:
    headers = dict(problem.headers)
    if problem.status == 401:
        headers["www-authenticate"] = "Bearer"
    elif problem.status in (429, 503):
        headers["retry-after"] = str(max(1, math.ceil(problem.retry_after)))
    body, media_type = problem.body(path, id)
    return Response(body, problem.status, headers, media_type)
