"""What a store says about itself, and the checks that a replica makes before it trusts one."""

import secrets

from pydantic import BaseModel, ValidationError

from adapters_store.errors import DamagedError, UnsuitableStoreError
from adapters_store.journal import create_once
from adapters_store.objects import Objects
from modulation.manifest import BackboneId

FORMAT_VERSION = 1
PATH = "store.json"


class Format(BaseModel):
    format_version: int


class Identity(Format):
    backbone: BackboneId
    id: str  # keeps stores that share a Redis apart
    salt: str  # for the checksum in key ids

    def require_backbone(self, backbone: BackboneId) -> None:
        if self.backbone.digest != backbone.digest:
            theirs, ours = (f"{id.name} ({id.digest[:12]})" for id in (self.backbone, backbone))
            raise UnsuitableStoreError(
                f"the store is for the backbone {theirs}, not {ours}; "
                "start with that one, or use another store"
            )


async def identify(objects: Objects, backbone: BackboneId) -> Identity:
    """Read the store's identity, or give an empty store one. Refuses a store that is not safe to use."""
    if (identity := await read_identity(objects)) is None:
        fresh = Identity(
            format_version=FORMAT_VERSION,
            backbone=backbone,
            id=secrets.token_hex(8),
            salt=secrets.token_hex(16),
        )
        await create_once(objects, PATH, fresh.model_dump_json(indent=2).encode())
        identity = _parse(await objects.read(PATH) or b"")
    identity.require_backbone(backbone)
    await require_create_if_absent(objects)
    return identity


async def read_identity(objects: Objects) -> Identity | None:
    return None if (data := await objects.read(PATH)) is None else _parse(data)


async def require_create_if_absent(objects: Objects) -> None:
    """Uses one small object that stays, so that a full disk does not keep a replica from starting."""
    path = "create-if-absent"
    if await objects.read(path) is None:
        await objects.create(path, b"")
    if await objects.create(path, b""):
        raise UnsuitableStoreError(
            "the store overwrites objects that it is asked only to create, so replicas would lose "
            "each other's changes; use a back end that honours conditional writes (If-None-Match)"
        )


def _parse(data: bytes) -> Identity:
    try:
        if (found := Format.model_validate_json(data).format_version) != FORMAT_VERSION:
            raise UnsuitableStoreError(
                f"the store has format {found}, and this release reads {FORMAT_VERSION}; upgrade modserve"
            )
        return Identity.model_validate_json(data)
    except ValidationError as error:
        raise DamagedError(f"the store's {PATH} is damaged; restore it from a backup") from error
