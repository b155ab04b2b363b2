"""Compiled kernels on disk. It is only ever a cache: a file that cannot be read or written costs a compile.

A file is the SHA-256 of its key and contents, then the contents. It appears whole, by a rename. Whoever compiles a
kernel holds its lock, so other threads and processes wait for that kernel and do not compile it again.
"""

import contextlib
import hashlib
import logging
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

_DIGEST_BYTES = 32
_LOCK_SECONDS = 60  # A lock dies with its holder, but a holder may also be stopped.

_log = logging.getLogger("gemmsmith")
_unsaved: dict[Path, bytes] = {}  # What could not be written, so that compiling ahead still serves this process.


def folder() -> Path:
    platform_cache = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("GEMMSMITH_CACHE_DIR") or Path(platform_cache, "gemmsmith")))


def is_writable() -> bool:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
    return os.path.isdir(folder()) and os.access(folder(), os.W_OK)


@contextlib.contextmanager
def compiling(key: str) -> Iterator[None]:
    """Holds a kernel's lock, if it can be had. The holder before may have left the kernel, so look for it again."""
    from filelock import FileLock

    path = folder() / f"{key}.lock"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # The folder is read-only, or has no locks.
            held.enter_context(FileLock(path, timeout=_LOCK_SECONDS))
        yield
        with contextlib.suppress(OSError):  # Whoever locks a new file of this name will find the kernel.
            path.unlink()


def read(key: str) -> bytes | None:
    if unsaved := _unsaved.get(_path(key)):
        return unsaved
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
        _unsaved[path] = contents
        with contextlib.suppress(OSError):
            draft.unlink()


def _path(key: str) -> Path:
    return folder() / f"{key}.kernel"


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
