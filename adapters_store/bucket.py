"""Objects on S3, Google Cloud Storage or Azure. Credentials and endpoints come from the usual variables."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import from_url

from adapters_store.errors import StoreUnavailableError, UnknownOutcomeError, UnsuitableStoreError
from adapters_store.objects import numbered

SCHEMES = ("s3", "gs", "az")
READ_SECONDS = 2.5
WRITE_SECONDS = 10.0
SLOWEST_BYTES_A_SECOND = 1 << 20
PROBES_AT_ONCE = 32

log = logging.getLogger(__name__)


class Bucket:
    def __init__(self, url: str) -> None:
        if url.partition("://")[0] not in SCHEMES:
            raise UnsuitableStoreError("a store is a folder, or a URL that begins with s3://, gs:// or az://")
        try:
            # No `client_options`: they would discard those of the environment, such as AWS_ALLOW_HTTP.
            self._store = from_url(
                url,
                retry_config={
                    "max_retries": 2,
                    "retry_timeout": timedelta(seconds=WRITE_SECONDS),
                    "backoff": {
                        "init_backoff": timedelta(milliseconds=50),
                        "max_backoff": timedelta(milliseconds=250),
                    },
                },
            )
        except (BaseError, ValueError) as error:
            raise UnsuitableStoreError(
                f"the store's URL is unusable: {_first_line(error)}; write one such as s3://bucket/prefix"
            ) from error

    async def read(self, path: str, nbytes: int = 0) -> bytes | None:
        async with _deadline(READ_SECONDS) as deadline:
            try:
                response = await obstore.get_async(self._store, path)
            except FileNotFoundError:
                return None
            seconds = READ_SECONDS + response.meta["size"] / SLOWEST_BYTES_A_SECOND
            deadline.reschedule(asyncio.get_running_loop().time() + seconds)
            return bytes(await response.bytes_async())

    async def create(self, path: str, data: bytes) -> bool:
        async with _deadline(WRITE_SECONDS + len(data) / SLOWEST_BYTES_A_SECOND, UnknownOutcomeError):
            try:
                await obstore.put_async(self._store, path, data, mode="create")
            except (AlreadyExistsError, PreconditionError):
                return False
            return True

    async def blank(self, path: str) -> None:
        async with _deadline(WRITE_SECONDS):
            await obstore.put_async(self._store, path, b"")

    async def delete(self, path: str) -> None:
        async with _deadline(WRITE_SECONDS):
            with suppress(FileNotFoundError):
                await obstore.delete_async(self._store, path)

    async def exist(self, paths: Sequence[str]) -> list[bool]:
        found: list[bool] = []
        for start in range(0, len(paths), PROBES_AT_ONCE):
            found += await asyncio.gather(*map(self._exists, paths[start : start + PROBES_AT_ONCE]))
        return found

    async def walk(self, folder: str) -> list[str]:
        return await self._list(folder, None, WRITE_SECONDS)

    async def newest(self, folder: str, after: int) -> tuple[int, bytes] | None:
        # A probe costs a tenth of a listing, and usually settles it.
        if after and not await self._exists(numbered(folder, after + 1)):
            return None
        paths = await self._list(folder, numbered(folder, after) if after else None, READ_SECONDS)
        stems = (path.rpartition("/")[2].removesuffix(".json") for path in paths)
        last = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        if last <= after:
            return None
        return last, await self.read(numbered(folder, last)) or b""

    async def tidy(self) -> None:
        """Every write is a single request, so an interrupted one leaves nothing."""

    def close(self) -> None:
        """The client's connections end with it."""

    async def _exists(self, path: str) -> bool:
        async with _deadline(READ_SECONDS):
            try:
                await obstore.head_async(self._store, path)
            except FileNotFoundError:
                return False
            return True

    async def _list(self, folder: str, offset: str | None, seconds_a_page: float) -> list[str]:
        paths: list[str] = []
        pages = obstore.list(self._store, folder, offset=offset, chunk_size=1000)
        while True:
            async with _deadline(seconds_a_page):
                page = await anext(pages, None)
            if page is None:
                return paths
            paths += [item["path"] for item in page]


@asynccontextmanager
async def _deadline(
    seconds: float, failure: type[StoreUnavailableError] = StoreUnavailableError
) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield deadline
    except TimeoutError as error:
        raise failure("the store is unavailable: it did not answer in time; try again shortly") from error
    except (BaseError, OSError, NotImplementedError) as error:
        # The client's message names the bucket and endpoint, which are the operator's business alone.
        log.warning("the store failed: %s", _first_line(error))
        raise failure("the store is unavailable, and the server's log says why; try again shortly") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
