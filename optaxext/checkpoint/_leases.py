"""A lease is a small file that keeps other jobs from deleting what this one is reading or has yet to commit.

It stops nobody from saving, and it ends with its process: at once for those who can see that process, and otherwise
when it is no longer renewed. A dead lease is deleted before the data that it held, and a job that finds its own lease
gone commits nothing.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import socket
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import psutil

from optaxext.checkpoint._background import Pulse
from optaxext.checkpoint._places import Place

EXPIRY_SECONDS = 600
RENEWAL_SECONDS = 60

_NAME = re.compile(r"lease-[0-9a-f]{16}-(?P<machine>[0-9a-f]{16})-(?P<pid>\d+)\.json")


class Lease:
    """On the stores and folders called `names`, for the length of a `with` block."""

    def __init__(self, folder: Place, token: str, names: Iterable[str]) -> None:
        self.file = folder / f"lease-{token}-{_machine()}-{os.getpid()}.json"
        self._data = json.dumps(sorted(names)).encode()
        self._renewing = threading.Lock()

    def __enter__(self) -> Self:
        try:
            self.file.write(self._data)
        except OSError:
            self._release()
            raise
        self._pulse = Pulse(self._renew, RENEWAL_SECONDS, at_once=False)
        return self

    def __exit__(self, *_: object) -> None:
        self._pulse.stop()
        self._release()

    def require_held(self) -> None:
        """Whoever takes a lease for dead deletes it first, and only then what it held."""
        try:
            with self._renewing:
                self.file.read()
        except FileNotFoundError:
            raise OSError(f"this job stalled, and another took it for dead and deleted {self.file}") from None

    def _renew(self) -> None:
        with contextlib.suppress(OSError), self._renewing:
            self.file.read()
            self.file.write(self._data)

    def _release(self) -> None:
        with contextlib.suppress(OSError):  # it expires
            self.file.delete_file()


def held_names(folder: Place, now: float) -> set[str]:
    """What live leases hold. Dead ones are deleted. Raises if a live one cannot be read.

    `now` is a time that the storage's own clock has reached, so the clocks of the hosts do not matter.
    """
    held: set[str] = set()
    for name, child in folder.children().items():
        if match := _NAME.fullmatch(name):
            has_ended = match["machine"] == _machine() and not _is_running(int(match["pid"]))
            if has_ended or now - child.modified > EXPIRY_SECONDS:
                (folder / name).delete_file()
            else:
                with contextlib.suppress(FileNotFoundError):
                    held.update(json.loads((folder / name).read()))
    return held


@functools.cache
def _machine() -> str:
    """The same for processes that see each other's ids. Containers may share a host's name and yet not do so."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    # A system may hide other users' processes.
    return hashlib.sha256(repr([*parts, os.getuid() if os.name == "posix" else 0]).encode()).hexdigest()[:16]


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
