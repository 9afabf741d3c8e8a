"""One request from its building to its answer: retries, errors and the answer's type."""

import abc
import itertools
import re
import ssl
from collections.abc import Container
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlencode

import httpx
from pydantic import BaseModel, ValidationError

from adapters_store.errors import InvalidError
from adapters_store.names import require_name
from modserve.client.access import ServerError, is_loopback, key_for, server_address
from modserve.client.retries import PASSING_FAULTS, Patience, retry_after
from modserve.client.steps import Pause, Plan

Model = TypeVar("Model", bound=BaseModel)

_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout)


class Session(abc.ABC):
    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout: float = 600,  # a purge or a collection may take minutes
        retries: int = 3,
        patience: float = 60,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        """`url` and `key` default to MODSERVE_URL and MODSERVE_KEY, and then to the server on this machine.

        A call gives up after `retries` faults, or once it has retried for `patience` seconds with no answer.
        A change is sent again only if the server cannot have made it.
        """
        address = server_address(url)
        self._local = is_loopback(address)
        self._where = f"{address.scheme}://{address.netloc.decode()}"
        self._retries, self._patience = retries, patience
        self._reached = False
        self._root = str(address.copy_with(query=None, fragment=None)).rstrip("/")
        self._headers = {"authorization": f"Bearer {key_for(address, key)}", "user-agent": "modserve"}
        self._extensions = {"timeout": httpx.Timeout(timeout, connect=min(timeout, 10)).as_dict()}
        try:
            # A proxy would carry the key off this machine.
            self._connect(verify=httpx.create_ssl_context(verify), trust_env=not self._local)
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            cure = "check HTTP_PROXY, HTTPS_PROXY, ALL_PROXY, NO_PROXY and SSL_CERT_FILE"
            raise ServerError(f"no connection can be prepared ({error}); {cure}") from error

    @abc.abstractmethod
    def _connect(self, **options: Any) -> None:
        """Get ready to send, with these options of httpx's clients."""

    def _request(
        self, method: str, route: str, *names: str | int, query: dict[str, Any] | None = None, **body: Any
    ) -> httpx.Request:
        """Each name fills one `things/{}` of the route. The body is httpx's `content`, `json` or `files`."""
        # Quoting would not do: servers decode %2F before they route, so a name could reach another route.
        for kind, name in zip(re.findall(r"(\w+)s/{}", route), names, strict=True):
            try:
                require_name(str(name), kind)
            except InvalidError as error:
                raise ServerError(str(error)) from None
        given = {name: value for name, value in (query or {}).items() if value is not None}
        try:
            url = self._root + route.format(*names) + (f"?{urlencode(given)}" if given else "")
            request = httpx.Request(method, url, headers=self._headers, extensions=self._extensions, **body)
        except (ValueError, httpx.InvalidURL) as error:
            raise ServerError(f"an argument cannot be sent: {error}") from error
        request.read()  # so that it goes in one write, and can go again
        return request

    def _send(
        self,
        request: httpx.Request,
        *,
        changes: bool,
        patience: Patience | None = None,
        final: Container[int | None] = (),
    ) -> Plan[httpx.Response]:
        """A successful response. After a fault, a request that `changes` something may have done so.

        The caller has a better cure than a retry for the `final` statuses.
        """
        patience, faults = patience or Patience(self._patience), 0
        for attempt in itertools.count():
            try:
                response: httpx.Response = yield request
            except httpx.RequestError as cause:
                error = self._unanswered(cause, changes)
                # A server that never answered is more likely a wrong URL than a restart.
                again = self._reached if isinstance(cause, _UNSENT) else not changes
            else:
                self._reached = True
                if response.is_success:
                    break
                error = self._refusal(response)
                # A 429 is given before any of the work is done.
                again = error.status == 429 or (error.status in PASSING_FAULTS and not changes)
            faults += error.status != 429
            if not again or error.status in final or faults > self._retries:
                raise error
            if (seconds := patience.pause(attempt, error.retry_after)) is None:
                raise error
            yield Pause(seconds)
        patience.renew()
        return response

    def _call(
        self, model: type[Model], method: str, route: str, *names: str | int, **rest: Any
    ) -> Plan[Model]:
        request = self._request(method, route, *names, **rest)
        return self._parsed(model, (yield from self._send(request, changes=method != "GET")))

    def _parsed(self, model: type[Model], response: httpx.Response) -> Model:
        try:
            return model.model_validate_json(response.content, extra="ignore")  # a newer server says more
        except ValidationError as error:
            raise ServerError(self._strange(response), response.status_code) from error

    def _refusal(self, response: httpx.Response) -> ServerError:
        detail = self._strange(response)
        with suppress(ValueError, TypeError, KeyError):
            detail = str(response.json()["detail"])
        if response.status_code == 404 and detail.startswith("there is no such route"):
            detail = f"{self._root} has no such route; its URL needs no /v1, or it is an older server"
        return ServerError(detail, response.status_code, retry_after(response))

    def _strange(self, response: httpx.Response) -> str:
        return (
            f"{self._where} answered {response.status_code}, not as modserve would; check the URL and proxy"
        )

    def _unanswered(self, cause: httpx.RequestError, changes: bool) -> ServerError:
        if isinstance(cause, httpx.ConnectError) and "[SSL" in str(cause):
            cure = "if it has no TLS use http://, and for a private authority set SSL_CERT_FILE"
            message = f"cannot reach {self._where} ({cause}); {cure}"
        elif isinstance(cause, _UNSENT):
            message = f"cannot reach {self._where} ({cause}); start `modserve serve`, or set MODSERVE_URL"
        else:
            cure = "the change may still have been made" if changes else "try again"
            message = f"{self._where} did not answer ({type(cause).__name__}); {cure}"
        error = ServerError(message)
        error.__cause__ = cause
        return error
