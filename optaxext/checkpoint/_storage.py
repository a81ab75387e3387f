"""A store is a flat Orbax checkpoint of arrays called a0, a1, ... Such names cannot collide as users' keys do.

TensorStore writes and reads it directly, since Orbax has no driver for S3, and waits at barriers for a host that has
failed.
"""

import collections
import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorstore as ts
from jax.sharding import Sharding

from optaxext.checkpoint._hosts import is_global, is_primary
from optaxext.checkpoint._places import Place, in_parallel

Index = tuple[slice, ...]

# A save holds a few files in memory at once. They grow with it, within these bounds, so that they do not get too many.
_LEAST_FILE_BYTES, _FILE_BYTES, _FILES = 2**22, 2**25, 512
_READ_AHEAD_BYTES = 2**27
_DATABASE = {"manifest_kind": "single", "max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}
_CONTEXT = {"cache_pool": {"total_bytes_limit": 10**8}, "file_io_concurrency": {"limit": 128}}


@dataclasses.dataclass(frozen=True)
class _HostArray:
    """What this process writes of one array."""

    shape: tuple[int, ...]
    dtype: Any
    chunk: tuple[int, ...]
    shards: list[tuple[Index, Any]]


class _Chunk(NamedTuple):
    """One file of a Zarr array. That which holds the metadata has no `data`."""

    name: str
    file: str
    index: Index = ()  # type: ignore[assignment]
    data: Any = None


@dataclasses.dataclass(frozen=True)
class Writing:
    """A store whose arrays are on the host. Each process calls `write`, and then process 0 calls `finish`."""

    store: Place
    arrays: dict[str, _HostArray]
    compress: bool
    separable: bool
    file_bytes: int

    def write(self, check: Callable[[], None]) -> list[Place]:
        """Writes this process's shards, and returns its files. `check` may raise to stop the waiting.

        A transaction holds all of its compressed chunks until it ends, so only a few small batches are under way at
        once. Each has a database of its own, since a bucket allows about one write a second to a database's index.
        """
        batches, context = self._batches(), ts.Context(_CONTEXT)
        is_joined = not self.separable and (jax.process_count() > 1 or len(batches) > 1)
        folders = [self._database(number) if is_joined else self.store for number in range(len(batches))]
        under_way: collections.deque[list[Any]] = collections.deque()
        with _as_os_errors():
            try:
                for folder, batch in zip(folders, batches, strict=True):
                    if len(under_way) == self.store.parallel_batches:
                        _wait_for(under_way.popleft(), check)
                    under_way.append(self._start(folder, batch, context))
            finally:
                _wait_for([write for writes in under_way for write in writes], check)
        if self.separable:
            return [self.store / chunk.file for batch in batches for chunk in batch]
        return [file for files in in_parallel(lambda folder: folder.files(), folders) for file in files]

    def finish(self, written: Sequence[Place]) -> list[Place]:
        """Joins the batches' databases, and describes the store for Orbax. Returns the files that this adds."""
        added = {self.store / "_METADATA"}
        if used := {file / ".." for file in written if file.name == "manifest.ocdbt"} - {self.store}:
            with _as_os_errors(), ts.Transaction(atomic=True) as transaction:
                context = ts.Context(_CONTEXT)
                whole = _open(self.store, is_database=True, context=context, is_new=True).with_transaction(transaction)
                parts = [_open(own, is_database=True, context=context) for own in used]
                _wait_for([part.experimental_copy_range_to(whole) for part in parts], check=lambda: None)
            added |= set(self.store.files()) - set(written)
        value = {"value_type": "np.ndarray", "skip_deserialize": False}
        tree = {
            str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value}
            for name in self.arrays
        }
        metadata = {"tree_metadata": tree, "use_ocdbt": not self.separable, "use_zarr3": False}
        (self.store / "_METADATA").write(json.dumps(metadata).encode())
        return sorted(added)

    def _database(self, batch: int) -> Place:
        return self.store / f"ocdbt.process_{jax.process_index()}{f'_{batch}' if batch else ''}"

    def _batches(self) -> list[list[_Chunk]]:
        """Each holds up to `file_bytes`, unless one chunk is larger."""
        batches: list[list[_Chunk]] = []
        bytes_left = -1
        for chunk in (chunk for name, parts in self.arrays.items() for chunk in _chunks(name, parts)):
            size = 0 if chunk.data is None else chunk.data.nbytes
            if size > bytes_left:
                batches.append([])
                bytes_left = self.file_bytes
            batches[-1].append(chunk)
            bytes_left = max(0, bytes_left - size)
        return batches

    def _start(self, folder: Place, batch: list[_Chunk], context: ts.Context) -> list[Any]:
        """The futures of the batch's writes, which are under way."""
        transaction = None if self.separable else ts.Transaction(atomic=True)
        files = _open(folder, is_database=not self.separable, context=context, is_new=True).with_transaction(
            transaction
        )
        arrays = {name: self._array(files, name) for name in {chunk.name for chunk in batch}}
        writes = [
            files.write(chunk.file, json.dumps(arrays[chunk.name].spec().to_json()["metadata"]))
            if chunk.data is None
            else arrays[chunk.name][chunk.index].write(chunk.data, can_reference_source_data_indefinitely=True).commit
            for chunk in batch
        ]
        if transaction is not None:
            _wait_for(writes, check=lambda: None)  # nothing is encoded or stored yet
            writes = [transaction.commit_async()]
        for write in writes:
            write.force()
        return writes

    def _array(self, files: ts.KvStore, name: str) -> ts.TensorStore:
        parts = self.arrays[name]
        metadata = {"chunks": parts.chunk, "compressor": {"id": "zstd", "level": 1} if self.compress else None}
        return ts.open(
            {"driver": "zarr", "metadata": metadata},
            kvstore=files / f"{name}/",
            dtype=parts.dtype,
            shape=parts.shape,
            open=True,
            assume_metadata=True,
        ).result()


def _chunks(name: str, parts: _HostArray) -> Iterator[_Chunk]:
    if is_primary():
        yield _Chunk(name, f"{name}/.zarray")
    for index, data in parts.shards:
        axes = [
            [
                (at // size, slice(at, min(at + size, stop)), slice(at - start, at - start + size))
                for at in range(start, stop, size)
            ]
            for (start, stop), size in zip(_bounds(index, parts.shape), parts.chunk, strict=True)
        ]
        for cell in itertools.product(*axes):
            position, in_array, in_shard = zip(*cell, strict=True)
            yield _Chunk(name, f"{name}/{'.'.join(map(str, position))}", in_array, data[in_shard])


def start_writing(store: Place, arrays: Mapping[str, Any], *, compress: bool, separable: bool) -> Writing:
    """Returns once `arrays` are on the host.

    A `separable` store keeps each array in a folder of its own, which can be deleted without the others.
    """
    total = sum(array.nbytes for array in arrays.values())
    file_bytes = min(_FILE_BYTES, max(_LEAST_FILE_BYTES, total // _FILES))
    parts = {name: _own_parts(array, turn, file_bytes) for turn, (name, array) in enumerate(arrays.items())}
    for own in parts.values():
        own.shards[:] = [(index, np.asarray(data)) for index, data in own.shards]
    return Writing(store, parts, compress, separable, file_bytes)


def read(store: Place, wanted: Sequence[tuple[str, Sharding | None]], *, is_database: bool) -> Iterator[Any]:
    """The named arrays. Each process reads its devices' parts; one with no sharding arrives as a NumPy array.

    Few are read ahead, so a caller that moves each to a device never holds them all twice.
    """

    def start(array: ts.TensorStore, sharding: Sharding | None) -> Callable[[], Any]:
        if sharding is None:
            return array.read().result
        indices = {
            _bounds(own, array.shape): own for own in sharding.addressable_devices_indices_map(array.shape).values()
        }
        parts = {bounds: array[index].read() for bounds, index in indices.items()}
        return lambda: jax.make_array_from_callback(
            array.shape, sharding, lambda index: parts[_bounds(index, array.shape)].result()
        )

    with _as_os_errors():
        files = _open(store, is_database=is_database)
        # A store never changes.
        spec = {"driver": "zarr", "recheck_cached_data": False, "recheck_cached_metadata": False}
        opened = [ts.open(spec, kvstore=files / f"{name}/", open=True, read=True) for name, _ in wanted]
        started: collections.deque[tuple[Callable[[], Any], int]] = collections.deque()
        ahead = 0
        for pending, (_, sharding) in zip(opened, wanted, strict=True):
            array = pending.result()
            ahead += (size := array.size * array.dtype.numpy_dtype.itemsize)
            while started and ahead > _READ_AHEAD_BYTES:
                ahead -= started[0][1]
                yield started.popleft()[0]()
            started.append((start(array, sharding), size))
        while started:
            yield started.popleft()[0]()


def _open(folder: Place, *, is_database: bool, context: ts.Context | None = None, is_new: bool = False) -> ts.KvStore:
    spec = folder.kvstore()
    if is_database:
        spec = {"driver": "ocdbt", "base": spec, "config": _DATABASE, "target_data_file_size": _FILE_BYTES}
        spec["assume_config"] = is_new  # or an empty index would be written first, and replaced at once
    return ts.KvStore.open(spec, context=context or ts.Context(_CONTEXT)).result()


def _own_parts(array: Any, turn: int, file_bytes: int) -> _HostArray:
    """Where devices hold copies of a shard, they take turns at writing it. Process 0 writes what only it has."""
    shape, is_jax = array.shape, isinstance(array, jax.Array)
    shard_shape = array.sharding.shard_shape(shape) if is_jax else shape
    if is_jax:
        copies = array.sharding.num_devices * math.prod(shard_shape) // array.size
        replica = turn % copies if is_global(array) else 0
        shards = [(shard.index, shard.data) for shard in array.addressable_shards if shard.replica_id == replica]
        for _, data in shards:
            data.copy_to_host_async()
    else:
        shards = [((slice(None),) * array.ndim, array.copy())] if is_primary() else []
    return _HostArray(shape, array.dtype, _chunk(shape, shard_shape, file_bytes // array.dtype.itemsize), shards)


def _chunk(shape: tuple[int, ...], shard_shape: tuple[int, ...], most_entries: int) -> tuple[int, ...]:
    """No chunk spans two shards, so each file has one writer."""
    chunk = list(shard_shape)
    while math.prod(chunk) > most_entries:
        axes = [
            axis for axis, size in enumerate(chunk) if size > 1 and (size % 2 == 0 or shard_shape[axis] == shape[axis])
        ]
        if not axes:
            break
        chunk[axes[0]] = -(-chunk[axes[0]] // 2)
    return tuple(chunk)


def _bounds(index: Any, shape: Sequence[int]) -> tuple[tuple[int, int], ...]:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def _wait_for(writes: list[Any], check: Callable[[], None]) -> None:
    """Every write ends before the first error is raised, or the rest would leave files behind the sweep."""
    for write in writes:
        write.force()
    for write in writes:
        while not write.done():
            try:
                write.exception(timeout=1)
            except TimeoutError:
                check()
    for write in writes:
        write.result()


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """TensorStore raises a ValueError for everything, and appends its source lines."""
    try:
        yield
    except ValueError as error:
        raise OSError(str(error).partition(" [source locations")[0]) from error
