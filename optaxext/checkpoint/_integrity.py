"""Checksums of files, which find damage, and digests of arrays, which find what has not changed."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from optaxext.checkpoint._hosts import Team, own_share
from optaxext.checkpoint._manifest import Checksum
from optaxext.checkpoint._places import Place, in_parallel


def checksums(files: Sequence[Place]) -> list[Checksum]:
    """Of files that this process has written, each of which is on the disk by the time this returns."""
    in_parallel(lambda place: place.flush(), {file / up for file in files for up in (".", "..", "../..")})
    return in_parallel(_checksum, files)


def damaged(team: Team, step: Place, files: Mapping[str, Mapping[str, Checksum]]) -> dict[tuple[str, str], str]:
    """What is wrong with each store's file that differs from its checksum. The processes share the reading."""

    def fault(name: tuple[str, str]) -> list[str]:
        store, file = name
        try:
            return [] if _checksum(step / store / file) == files[store][file] else [*name, "altered or truncated"]
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return [*name, "missing"]

    faults = in_parallel(fault, own_share([(store, file) for store, own in files.items() for file in own]))
    return {(store, file): what for own in team.decide(list(filter(None, faults))) for store, file, what in own}


def digests(team: Team, arrays: list[Any]) -> list[str]:
    """One SHA-256 an array, the same in every process. The same values under another sharding get another."""

    def combine(everyone: list[list[str]]) -> list[str]:
        return [hashlib.sha256(bytes.fromhex("".join(parts))).hexdigest() for parts in zip(*everyone, strict=True)]

    return team.decide(in_parallel(_local_digest, arrays), combine)


def _checksum(file: Place) -> Checksum:
    size = crc = 0
    for block in file.blocks():
        size, crc = size + len(block), zlib.crc32(block, crc)
    return Checksum(size, crc)


def local_parts(array: Any) -> list[tuple[Any, Any]]:
    """The index and the data of each shard that this process answers for."""
    if isinstance(array, jax.Array):
        return [(shard.index, shard.data) for shard in array.addressable_shards if shard.replica_id == 0]
    return [((slice(None),) * array.ndim, array)]


def _local_digest(array: Any) -> str:
    digest = hashlib.sha256(f"{array.dtype.name} {array.shape}".encode())
    for index, data in local_parts(array):
        digest.update(str([part.start or 0 for part in index]).encode())
        digest.update(np.ascontiguousarray(data).view(np.uint8).data)
    return digest.hexdigest()
