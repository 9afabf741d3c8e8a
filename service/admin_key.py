"""The admin key: the one that a server makes for itself, and what a chosen one must be."""

import contextlib
import logging
import os
import re
import secrets
import tempfile
from pathlib import Path

from service.settings import StartError

logger = logging.getLogger(__name__)

SHORTEST = 16  # characters; wrong guesses are not throttled


def admin_key_from(path: Path) -> str:
    """The file is made whole or not at all, for its owner alone, and two first starts agree on it."""
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                print(f"ms_admin_{secrets.token_urlsafe(32)}", file=draft, flush=True)
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        key = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise StartError(
            f"cannot keep the admin key in {path} ({error.strerror}); pass --admin-key"
        ) from error
    if not key:
        raise StartError(f"{path} is empty; delete it, and the next start makes a new admin key")
    return key


def require_usable(key: str, loopback: bool) -> None:
    """A short key passes, with a warning, only where no other machine can guess at it."""
    cure = "use one from `openssl rand -hex 24`"
    if not re.fullmatch("[!-~]+", key):
        raise StartError(f"the admin key has spaces or characters that a header cannot carry; {cure}")
    if len(key) < SHORTEST:
        weakness = f"the admin key has under {SHORTEST} characters, so it could be guessed; {cure}"
        if not loopback:
            raise StartError(weakness)
        logger.warning(weakness)
