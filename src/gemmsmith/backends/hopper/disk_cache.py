"""Compiled kernels on disk. It is only ever a cache: a file that cannot be read or written costs a compile.

A file is the SHA-256 of its key and contents, then the contents. It appears whole, by a rename.
"""

import contextlib
import hashlib
import logging
import os
import uuid
from pathlib import Path

_DIGEST_BYTES = 32
_log = logging.getLogger("gemmsmith")


def folder() -> Path:
    platform_cache = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("GEMMSMITH_CACHE_DIR") or Path(platform_cache, "gemmsmith")))


def read(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    contents = stored[_DIGEST_BYTES:]
    return contents if stored[:_DIGEST_BYTES] == _digest(key, contents) else None


def write(key: str, contents: bytes) -> None:
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(key, contents) + contents)
        draft.replace(path)
    except OSError as error:
        _log.info("cannot keep a kernel in %s: %s", path.parent, error)
        with contextlib.suppress(OSError):
            draft.unlink()


def _path(key: str) -> Path:
    return folder() / f"{key}.kernel"


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
