"""The back end that a location names. It imports no torch, so that a mistake there can be refused at once."""

from contextlib import closing
from pathlib import Path

from adapters_store.bucket import Bucket
from adapters_store.folder import Folder
from adapters_store.identity import Identity, read_identity, require_create_if_absent
from adapters_store.objects import Objects


def open_objects(location: str | Path) -> Objects:
    if isinstance(location, str) and "://" in location:
        return Bucket(location)
    return Folder(Path(location).expanduser())


async def try_store(location: str) -> Identity | None:
    """The refusals of `open_store` that need no backbone. A new store has no identity yet."""
    with closing(open_objects(location)) as objects:
        await objects.tidy()
        identity = await read_identity(objects)
        await require_create_if_absent(objects)
        return identity
