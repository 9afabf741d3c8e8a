"""What replicas share through Redis: change notices and rate limits. All of it may be lost at any time."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from adapters_store.errors import InvalidError
from adapters_store.names import is_name
from adapters_store.tasks import Tasks

CALL_SECONDS = 0.25
REST_SECONDS = 1.0  # after a failure, before Redis is tried again
SILENCE_SECONDS = 2.0

# limits.Bucket.take, on Redis's clock, with some spare tokens granted too. Lua would truncate bare numbers.
TAKE = """
local rate, cost, spare = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('TIME')
local now, burst = time[1] + time[2] / 1e6, math.max(rate, 1)
local kept = redis.call('HMGET', KEYS[1], 'tokens', 'at')
local elapsed = math.max(0, now - (tonumber(kept[2]) or now))
local tokens = math.min(burst, (tonumber(kept[1]) or burst) + elapsed * rate)
local short = math.min(cost, burst) - tokens
if short > 0 then return {tostring(short / rate), '0'} end
spare = math.max(0, math.min(spare, math.floor(tokens - cost)))
tokens = tokens - cost - spare
redis.call('HSET', KEYS[1], 'tokens', tokens, 'at', string.format('%.6f', now))
redis.call('EXPIRE', KEYS[1], math.min(86400, math.ceil((burst - tokens) / rate) + 1))
return {'0', tostring(spare)}
"""

log = logging.getLogger(__name__)


def redis_client(url: str) -> Redis:
    """It connects on first use."""
    try:
        # One retry, for a pooled connection that Redis closed when it restarted.
        client: Redis = Redis.from_url(url, retry=Retry(NoBackoff(), 1), socket_connect_timeout=1)
    except ValueError as error:
        raise InvalidError("the Redis URL must be like redis://host:6379/0, or rediss:// for TLS") from error
    return client


class Cluster:
    def __init__(self, url: str, store_id: str, tasks: Tasks) -> None:
        self._redis = redis_client(url)
        self.connected = False  # whether notices are arriving
        self._prefix = f"modserve:{store_id}"
        self._replica = secrets.token_hex(8)
        self._tasks = tasks
        self._take = self._redis.register_script(TAKE)
        self._resting_until = 0.0

    def announce(self, kind: str, name: str) -> None:
        self._tasks.spawn(
            self._call(lambda: self._redis.publish(self._prefix, f"{self._replica} {kind} {name}"), 2.0)
        )

    async def take(self, tenant: str, rate: float, cost: float, spare: int) -> tuple[float, float] | None:
        """Seconds to wait (0 if taken) and spare tokens granted; None while Redis is away."""
        if monotonic() < self._resting_until:
            return None
        answer = await self._call(
            lambda: self._take([f"{self._prefix}:{tenant}"], [rate, cost, spare]), CALL_SECONDS
        )
        return (float(answer[0]), float(answer[1])) if answer else None

    async def listen(self, hearers: Mapping[str, Callable[[str], None]]) -> None:
        complain = True
        while True:
            try:
                await self._hear(hearers)
            except (RedisError, OSError) as error:
                if complain or self.connected:
                    log.warning("Redis is away, so changes spread slower and limits are local: %r", error)
            complain = self.connected = False
            await asyncio.sleep(REST_SECONDS)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _hear(self, hearers: Mapping[str, Callable[[str], None]]) -> None:
        async with self._redis.pubsub() as channel:
            async with asyncio.timeout(SILENCE_SECONDS):
                await channel.subscribe(self._prefix)
            while True:
                # A connection can die without a word, so silence is answered with a ping that must return.
                async with asyncio.timeout(3 * SILENCE_SECONDS):
                    while not (message := await channel.get_message(timeout=SILENCE_SECONDS)):
                        await channel.ping()
                self.connected = True
                if message["type"] == "message":
                    match message["data"].decode(errors="replace").split(" "):
                        case [replica, kind, name] if (
                            replica != self._replica and kind in hearers and is_name(name)
                        ):
                            hearers[kind](name)

    async def _call(self, command: Callable[[], Awaitable[Any]], seconds: float) -> Any:
        try:
            async with asyncio.timeout(seconds):
                return await command()
        except (RedisError, OSError):
            self._resting_until = monotonic() + REST_SECONDS
            return None
