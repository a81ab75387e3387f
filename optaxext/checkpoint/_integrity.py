"""Checksums of files, which find damage, and digests of arrays, which find what has not changed."""

import hashlib
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optaxext.checkpoint import _hosts
from optaxext.checkpoint._manifest import Checksum

_BLOCK_BYTES = 2**18


def checksums(store: Path) -> dict[str, Checksum]:
    """Of every file in a store, each of which is on the disk by the time this returns."""
    files = sorted(path for path in store.rglob("*") if path.is_file())
    with ThreadPoolExecutor() as pool:
        list(pool.map(flush, [*files, *{file.parent for file in files}, store.parent]))
        sums = pool.map(_checksum, files)
        return {file.relative_to(store).as_posix(): own for file, own in zip(files, sums, strict=True)}


def damaged(folder: Path, files: Mapping[str, Mapping[str, Checksum]]) -> list[tuple[str, str]]:
    """The stores and names of the files that differ from their checksums. The processes share the reading."""
    names = [(store, file) for store, own in files.items() for file in own]

    def differs(index: int) -> bool:
        store, file = names[index]
        try:
            return _checksum(Path(os.path.normpath(folder / store / file))) != files[store][file]
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return True

    flags, own = np.zeros(len(names), bool), _hosts.own_share(range(len(names)))
    with ThreadPoolExecutor() as pool:
        flags[list(own)] = list(pool.map(differs, own))
    return [names[index] for index in np.flatnonzero(_hosts.gather(flags).any(0))]


def digests(arrays: list[Any]) -> list[str]:
    """One SHA-256 an array, the same in every process. The same values under another sharding get another."""
    with ThreadPoolExecutor() as pool:
        own = np.frombuffer(b"".join(pool.map(_local_digest, arrays)), np.uint8).reshape(len(arrays), 32)
    return [hashlib.sha256(parts.tobytes()).hexdigest() for parts in _hosts.gather(own).swapaxes(0, 1)]


def flush(path: Path) -> None:
    """Makes a file, or a folder's list of names, survive a loss of power. Windows offers no way to."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _checksum(path: Path) -> Checksum:
    size = crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return Checksum(size, crc)


def _local_digest(array: Any) -> bytes:
    if isinstance(array, jax.Array):
        parts = [(shard.index, shard.data) for shard in array.addressable_shards if shard.replica_id == 0]
    else:
        parts = [((slice(None),) * array.ndim, array)]
    digest = hashlib.sha256(f"{array.dtype.name} {array.shape}".encode())
    for index, data in parts:
        digest.update(str([part.start or 0 for part in index]).encode())
        digest.update(np.ascontiguousarray(data).view(np.uint8).data)
    return digest.digest()
