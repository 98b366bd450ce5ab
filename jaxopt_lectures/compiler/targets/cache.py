"""Keeps machine code between processes, in the folder of JAX's persistent cache if one is set.

An entry begins with a digest of its key and its code, so one that is damaged, or that belongs to
another kernel, processor or compiler, is never run.
"""

import contextlib
import hashlib
import pathlib
import uuid
from collections.abc import Callable

from jaxopt_lectures.tracing.quirks import setting


def cached(key: bytes, compile_code: Callable[[], bytes]) -> bytes:
    """The code for `key`, which must cover all that the code depends on."""
    folder = setting("jax_compilation_cache_dir")
    if not (folder and setting("jax_enable_compilation_cache")) or "://" in str(folder):
        return compile_code()
    path = pathlib.Path(folder, "jaxopt_lectures", hashlib.sha256(key).hexdigest())
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry == _entry(key, code := entry[hashlib.sha256().digest_size :]):
            return code
    code, partial = compile_code(), path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):  # A folder that is full or read-only must not end a solve.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_entry(key, code))
        partial.replace(path)
    return code


def _entry(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest() + code
