"""The file of a checkpoint: arrays and a header of JSON in one NumPy archive, with no pickle."""

import contextlib
import json
import os
import pathlib
import sys
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

FORMAT = 3
NAME = "checkpoint.npz"


class CheckpointError(ValueError):
    """A checkpoint cannot be used. It has been left as it was."""


def leaf_key(tree: str, place: int) -> str:
    """A leaf is known by its place in its tree, so that a field may be renamed."""
    return f"{tree}/{place}"


@contextlib.contextmanager
def locked(folder: pathlib.Path) -> Iterator[None]:
    """Keep other runs out of `folder`. The system frees it if this process dies."""
    if sys.platform == "win32":  # Which cannot lock a folder.
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"Another run is using the checkpoint folder {folder}. Wait for it to end, or give "
                "this run a folder of its own."
            ) from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield
    finally:
        os.close(handle)


def write(folder: pathlib.Path, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """The old checkpoint gives way only once the new one is whole, and on the disk."""
    layout = [[name, array.dtype.name, array.shape] for name, array in arrays.items()]
    text = json.dumps({"format": FORMAT, **header, "arrays": layout})
    # As bytes, since NumPy's format has no name for such types as bfloat16.
    members: Any = {
        str(i): array.reshape(-1).view(np.uint8)
        for i, array in enumerate(map(np.ascontiguousarray, arrays.values()))
    }
    draft = folder / f"{NAME}.partial"
    with draft.open("wb") as file:
        np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **members)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / NAME)


def read(folder: pathlib.Path) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
    """The header and the arrays, or None if there is no checkpoint. The archive's checksums
    cover every byte of them."""
    if not (path := folder / NAME).exists():
        return None
    with path.open("rb") as file:
        try:
            if damaged := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            file.seek(0)
            members = np.load(file, allow_pickle=False)
            header = json.loads(members["header"].tobytes())
            if header["format"] in range(1, FORMAT + 1):
                rows = enumerate(header["arrays"])
                arrays = {
                    name: members[str(i)].view(kind).reshape(shape)
                    for i, (name, kind, shape) in rows
                }
                return header, arrays
        except Exception as error:  # Damage can show as nearly any exception.
            raise CheckpointError(
                f"The checkpoint {path} is damaged ({error}). Move it away to start anew."
            ) from error
    raise CheckpointError(
        f"The checkpoint {path} has format {header['format']}, and this release reads up to "
        f"{FORMAT}. Upgrade the package."
    )
