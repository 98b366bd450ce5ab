"""Keeps compiled code between processes, in the user's cache folder.

An entry is sealed by its key: it is encrypted with a stream drawn from the key, and signed with it.
So one that is damaged or foreign is never run, and the constants of a user's function, which are
part of its key, cannot be read from it.
"""

import contextlib
import functools
import hashlib
import hmac
import os
import pathlib

import numpy as np
import platformdirs

from jaxopt_lectures.pytrees import FIRST_IMPORT

MOST_BYTES = 2**28

_PACKAGE = pathlib.Path(__file__).parents[2]
_SUFFIX = ".kernel"
_NONCE, _SIGNATURE = 16, 32  # Bytes.


def folder() -> pathlib.Path | None:
    """None if the cache is off, or if somebody else could write there."""
    name = os.environ.get("JAXOPT_LECTURES_CACHE")
    if name is None:
        name = platformdirs.user_cache_dir("jaxopt_lectures", appauthor=False)
    with contextlib.suppress(OSError):
        if name:
            (path := pathlib.Path(name, "kernels")).parent.mkdir(0o700, parents=True, exist_ok=True)
            path.mkdir(0o700, exist_ok=True)
            owner = path.stat()
            is_own = os.name != "posix" or (owner.st_uid, owner.st_mode & 0o022) == (os.getuid(), 0)
            return path if is_own else None
    return None


def read(key: bytes) -> bytes | None:
    """What was kept under `key`, which must cover all that it depends on."""
    if (home := folder()) is None:
        return None
    with contextlib.suppress(OSError):
        entry = (path := _path(home, key)).read_bytes()
        signature, sealed = entry[:_SIGNATURE], entry[_SIGNATURE:]
        if hmac.compare_digest(signature, hmac.digest(key, sealed, "sha256")):
            with contextlib.suppress(OSError):
                os.utime(path)  # Those used last are kept longest.
            return _masked(key + sealed[:_NONCE], sealed[_NONCE:])
    return None


def write(key: bytes, content: bytes) -> None:
    """A folder that is full or read-only costs only the entry."""
    if (home := folder()) is None:
        return
    nonce, path = os.urandom(_NONCE), _path(home, key)
    sealed, partial = nonce + _masked(key + nonce, content), path.with_stem(nonce.hex())
    with contextlib.suppress(OSError):
        try:
            with open(partial, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(hmac.digest(key, sealed, "sha256") + sealed)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _trim(home)


def _path(home: pathlib.Path, key: bytes) -> pathlib.Path:
    return home / (hashlib.sha256(b"name" + key).hexdigest() + _SUFFIX)


def _masked(secret: bytes, content: bytes) -> bytes:
    stream = hashlib.shake_256(secret).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()


def _trim(home: pathlib.Path) -> None:
    entries = [
        (own.stat(), own.path) for own in list(os.scandir(home)) if own.name.endswith(_SUFFIX)
    ]
    total = 0
    for facts, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (total := total + facts.st_size) > MOST_BYTES:
            os.unlink(path)


def _sources() -> list[str]:
    found = []
    for parent, folders, names in os.walk(_PACKAGE):
        folders[:] = [name for name in folders if name != "__pycache__"]
        found += [parent + os.sep + name for name in names if name.endswith((".py", ".ll"))]
    return sorted(found)


@functools.cache
def source_digest() -> str:
    """That of the package's files."""
    digest = hashlib.sha256()
    for path in _sources():
        with open(path, "rb", buffering=0) as file:
            digest.update(hashlib.sha256(file.read()).digest())
    return digest.hexdigest()


def is_source_loaded() -> bool:
    """Whether those files are the code that this process runs, as after an upgrade they are not."""
    with contextlib.suppress(OSError, ValueError):
        return max(os.stat(path).st_ctime for path in _sources()) < FIRST_IMPORT
    return False
