"""Paths on a file system, with the few operations that an object store offers too."""

import contextlib
import dataclasses
import errno
import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_BLOCK_BYTES = 2**18
_THREADS = 16
# What a file system answers when it lacks an operation, as mounted buckets and some network shares do.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class Child(NamedTuple):
    is_folder: bool
    is_link: bool = False
    modified: float = 0.0  # by the storage's own clock


@dataclasses.dataclass(frozen=True, order=True)
class Place:
    """A file or folder. Every failure is an `OSError`."""

    path: str
    parallel_batches: ClassVar[int] = 4  # how many a save writes at once, each of which it holds in memory

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, relative: str) -> Self:
        return dataclasses.replace(self, path=posixpath.normpath(posixpath.join(self.path, relative)))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def resolved(self) -> Self:
        return dataclasses.replace(self, path=Path(os.path.realpath(self.path)).as_posix())

    def children(self) -> dict[str, Child]:
        """Empty unless this is a folder."""
        found = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self.path):
                with contextlib.suppress(FileNotFoundError):
                    own = os.lstat(path := os.path.join(self.path, name))
                    found[name] = Child(os.path.isdir(path), stat.S_ISLNK(own.st_mode), own.st_mtime)
        return found

    def files(self) -> list[Self]:
        """At any depth."""
        return [self / path.as_posix() for path in Path(self.path).rglob("*") if path.is_file()]

    def blocks(self) -> Iterator[bytes]:
        with open(self.path, "rb", buffering=0) as file:
            while block := file.read(_BLOCK_BYTES):
                yield block

    def read(self) -> bytes:
        return b"".join(self.blocks())

    def write(self, data: bytes) -> None:
        Path(self.path).write_bytes(data)

    def publish(self, data: bytes, draft: str) -> None:
        """Makes the file appear whole, or replaces it. No other writer may use the name `draft` beside it."""
        folder = self / ".."
        folder.make_folder()
        (folder / draft).write(data)
        (folder / draft).flush()
        try:
            os.replace((folder / draft).path, self.path)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self.write(data)  # a mounted bucket that cannot rename shows a file only once it is closed
        folder.flush()
        (folder / "..").flush()

    def copy_to(self, target: Self) -> None:
        """Of a file that never changes, so that a hard link can serve."""
        (target / "..").make_folder()
        try:
            os.link(self.path, target.path)
        except FileExistsError:
            if not os.path.samefile(self.path, target.path):  # an earlier copy may have been cut off
                shutil.copyfile(self.path, target.path)
        except OSError:
            shutil.copyfile(self.path, target.path)
        target.flush()
        (target / "..").flush()

    def flush(self) -> None:
        """Makes a file, or a folder's list of names, survive a loss of power, where the system has a way to."""
        if os.name == "posix":
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
            finally:
                os.close(descriptor)

    def make_folder(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def delete_file(self) -> None:
        """Of a link, it deletes only the link."""
        Path(self.path).unlink(missing_ok=True)

    def delete_folder(self) -> None:
        """As much as can be deleted. It follows no link."""
        shutil.rmtree(self.path, ignore_errors=True)

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def kvstore(self) -> dict[str, Any]:
        """This folder for TensorStore. Each file has one writer, so it needs no lock and no rename."""
        unlocked = {"file_io_locking": {"mode": "non_atomic"}, "file_io_sync": False}
        return {"driver": "file", "path": f"{self.path}/", **unlocked}


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    items = list(items)
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            results = pool.map(function, items) if len(items) > 1 else map(function, items)
        except RuntimeError:  # Python 3.12 starts no thread once the script has ended
            results = map(function, items)
        return list(results)
