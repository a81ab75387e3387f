"""Where steps and stores lie in a checkpoint folder, how a step is committed, and what may be deleted."""

import contextlib
import dataclasses
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from optaxext.checkpoint import _manifest
from optaxext.checkpoint._integrity import flush
from optaxext.checkpoint._manifest import ARRAY_NAME, SHARED, STORE_NAME, Manifest

if sys.platform != "win32":
    import fcntl

_MANIFEST = "optaxext.json"
_DRAFT = "optaxext.json.tmp"
_STEP_NAME = re.compile(r"step_(0|[1-9][0-9]*)")
_STORE_OR_DRAFT = re.compile(rf"{STORE_NAME.pattern}(\.orbax-checkpoint-tmp.*)?")


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path

    def steps(self) -> list[int]:
        """The finished steps, in order."""
        return sorted(step for step in self._step_folders() if self.manifest_path(step).is_file())

    def step_path(self, step: int) -> Path:
        return self.path / f"step_{step}"

    def manifest_path(self, step: int) -> Path:
        return self.step_path(step) / _MANIFEST

    def store_path(self, step: int, store: str) -> Path:
        return Path(os.path.normpath(self.step_path(step).resolve() / store))

    def manifest(self, step: int) -> Manifest:
        return _manifest.load(self.manifest_path(step))

    def commit(self, step: int, manifest: Manifest) -> None:
        """One rename makes the step appear, or replaces it."""
        draft = self.step_path(step) / _DRAFT
        draft.write_bytes(_manifest.dump(manifest))
        flush(draft)
        draft.replace(self.manifest_path(step))
        flush(self.step_path(step))
        flush(self.path)

    def forget(self, step: int) -> None:
        """Makes the step disappear at once. `sweep` frees its space."""
        (self.step_path(step) if self.is_link(step) else self.manifest_path(step)).unlink(missing_ok=True)

    def is_link(self, step: int) -> bool:
        return self.step_path(step).is_symlink()

    def can_share(self) -> bool:
        """A linked `shared/` is another run's, whose retention knows nothing of this one's steps."""
        return not (self.path / SHARED).is_symlink()

    def in_use(self) -> contextlib.AbstractContextManager[bool]:
        """Keeps every other Checkpointer from sweeping what this one is reading or has yet to commit."""
        return self._lock(exclusive=False)

    def sweep(self) -> None:
        """Deletes what no finished step needs: the data of forgotten steps, and the remains of failed saves."""
        with self._lock(exclusive=True) as is_alone:
            if not is_alone:
                return
            needed: dict[str | None, set[str | None]] = {}
            unreadable = []
            for path in {*self.path.rglob(_MANIFEST), *self.path.glob(f"*/{_MANIFEST}")}:
                try:
                    for entry in _manifest.load(path).entries:
                        needed.setdefault(entry.store and Path(entry.store).name, set()).add(entry.name)
                except (OSError, ValueError):
                    unreadable.append(path.parent)
            # What a damaged manifest refers to is unknown, and someone may yet repair it.
            for folder in [*map(self.step_path, self._step_folders()), *([] if unreadable else [self.path / SHARED])]:
                if folder not in unreadable and not folder.is_symlink():
                    _sweep_folder(folder, needed)

    def _step_folders(self) -> list[int]:
        return [int(match[1]) for child in _listing(self.path) if (match := _STEP_NAME.fullmatch(child.name))]

    @contextlib.contextmanager
    def _lock(self, *, exclusive: bool) -> Iterator[bool]:
        """Yields False if another holds it. On a file system without locks, everyone gets it."""
        with contextlib.ExitStack() as held:
            is_ours = True
            if sys.platform != "win32":
                try:
                    descriptor = os.open(self.path, os.O_RDONLY)
                    held.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
                    # Closing is not enough if a data loader has forked in the meantime.
                    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                except OSError as error:
                    is_ours = not isinstance(error, BlockingIOError)
            yield is_ours


def new_store(token: str, *, shared: bool) -> str:
    """A store's path from its step's folder."""
    return f"../{SHARED}/arrays-{token}" if shared else f"arrays-{token}"


def _sweep_folder(folder: Path, needed: dict[str | None, set[str | None]]) -> None:
    """Only names that a Checkpointer gives are touched. What cannot be deleted now is tried again after each save."""
    for child in _listing(folder):
        if child.name in needed:
            for array in [] if child.is_symlink() else _listing(child):
                if ARRAY_NAME.fullmatch(array.name) and array.name not in needed[child.name]:
                    shutil.rmtree(array, ignore_errors=True)
        elif _STORE_OR_DRAFT.fullmatch(child.name):
            shutil.rmtree(child, ignore_errors=True)
    with contextlib.suppress(OSError):
        (folder / _DRAFT).unlink(missing_ok=True)
        folder.rmdir()


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
