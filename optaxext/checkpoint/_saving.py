"""One save: a part that needs the caller's arrays, and a part that runs in the background."""

import contextlib
import dataclasses
import errno
import posixpath
import secrets
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from optaxext.checkpoint import _integrity, _manifest, _retention, _storage
from optaxext.checkpoint._folder import Folder, is_link
from optaxext.checkpoint._hosts import Team, is_primary
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._leases import Lease
from optaxext.checkpoint._manifest import SHARED, Checksum, Manifest, array_of
from optaxext.checkpoint._places import Place, in_parallel
from optaxext.checkpoint._unfused import without_stacks
from optaxext.checkpoint._values import Entry, encode, unusable

# An array that has stayed the same is in the latest step. The others serve if that one is damaged.
_SEARCHED_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Policy:
    max_checkpoints: int | None
    compress: bool
    incremental: bool
    replace: bool = False  # a step that exists
    resumed: int | None = None  # the step that was last restored


def savable_leaves(tree: Any) -> dict[Key, Any]:
    """Raises unless every leaf of `tree` can be saved."""
    leaves = Keyed.of(without_stacks(tree)).leaves
    reasons = [f"{key} {why}" for key, leaf in leaves.items() if (why := unusable(leaf, needs_value=True))]
    if reasons:
        raise ValueError("The tree cannot be saved:\n  " + "\n  ".join(reasons))
    return leaves


class Save:
    """Every process makes one, and starts it."""

    def __init__(self, team: Team, folder: Folder, step: int, policy: Policy) -> None:
        self._team, self._folder, self._step, self._policy = team, folder, step, policy

    def start(self, leaves: Mapping[Key, Any], cleanup: contextlib.ExitStack) -> Callable[[], None]:
        """Takes what it needs of `leaves`, and returns the rest of the work. `cleanup` must be closed after that."""
        encoded = [encode(key, leaf) for key, leaf in leaves.items()]
        layout = [[str(entry.key), entry.dtype, list(entry.shape)] for entry, data in encoded if data is not None]
        claim = self._team.decide(zlib.crc32(repr(layout).encode()), lambda own: self._claim(own, cleanup))
        self._store, lease, reusable = claim
        if not is_primary() and lease not in self._folder.place.children():
            raise OSError("it does not see the folder that process 0 writes to. Pass one that all hosts share")
        draft, arrays = self._draft(encoded, _manifest.parse(reusable.encode(), self._folder))
        place = self._store_place(self._store)
        for folder in (self._folder.step(self._step), *([place] if arrays else [])):
            folder.make_folder()
        writing = _storage.start_writing(place, arrays, compress=self._policy.compress, separable=self._is_shared)
        self._team.decide(None)  # so that all fail in this call if one does
        return lambda: self._finish(draft, writing)

    @property
    def _is_shared(self) -> bool:
        return "/" in self._store

    def _claim(self, layouts: list[int], cleanup: contextlib.ExitStack) -> list[str]:
        """In process 0: the new store's path from the step's folder, the lease's name, and what may be reused."""
        if odd := [index for index, layout in enumerate(layouts) if layout != layouts[0]]:
            raise OSError(f"process {odd[0]} has arrays of other paths, shapes or dtypes. Save the same tree in each")
        folder, self._token = self._folder, secrets.token_hex(8)
        is_shared = self._policy.incremental and folder.can_share()
        store = f"../{SHARED}/arrays-{self._token}" if is_shared else f"arrays-{self._token}"
        if is_link(folder.step(self._step)):
            folder.forget(self._step)
        folder.place.make_folder()
        cleanup.callback(_retention.sweep, folder)
        held = set(self._recent(lambda _: True).files if is_shared else ())
        names = [folder.step(self._step).name, *map(posixpath.basename, [store, *held]), *([SHARED] * is_shared)]
        self._lease = cleanup.enter_context(Lease(folder.place, self._token, names))
        # Only what a manifest needs now that the lease holds it is safe from a sweep that has already begun.
        reusable = self._recent(held.__contains__) if held else Manifest([], {})
        return [store, self._lease.file.name, _manifest.dump(reusable).decode()]

    def _recent(self, may_use: Callable[[str], bool]) -> Manifest:
        """One entry for each array that recent steps have in this folder's own shared stores."""

        def manifest(step: int) -> Manifest:
            with contextlib.suppress(OSError, ValueError):
                return self._folder.manifest(step)
            return Manifest([], {})

        steps = [step for step in self._folder.steps() if not is_link(self._folder.step(step))]
        entries: dict[str, Entry] = {}
        files: dict[str, dict[str, Checksum]] = {}
        for own in in_parallel(manifest, steps[-_SEARCHED_STEPS:]):
            usable = {store for store in own.files if may_use(store) and not is_link(self._store_place(store))}
            entries |= {entry.digest: entry for entry in own.entries if entry.digest and entry.store in usable}
            files |= {store: files.get(store, {}) | own.files[store] for store in usable if "/" in store}
        return Manifest([entry for entry in entries.values() if entry.store in files], files)

    def _store_place(self, store: str) -> Place:
        return self._folder.step(self._step) / store

    def _draft(self, encoded: list[tuple[Entry, Any]], reusable: Manifest) -> tuple[Manifest, dict[str, Any]]:
        """The manifest, but for the files of the new store, and the arrays to put in that."""
        large = {entry.key: data for entry, data in encoded if data is not None and self._is_shared}
        digests = dict(zip(large, _integrity.digests(self._team, list(large.values())), strict=True))
        reused = self._intact(reusable, set(digests.values()))
        places = {entry.digest: (entry.store, entry.name) for entry in reused}
        entries: list[Entry] = []
        arrays: dict[str, Any] = {}
        for entry, data in encoded:
            if data is not None:
                digest, name = digests.get(entry.key), f"a{len(arrays)}"
                if digest is None or digest not in places:
                    arrays[name], places[digest] = data, (self._store, name)
                entry = dataclasses.replace(entry, store=places[digest][0], name=places[digest][1], digest=digest)
            entries.append(entry)
        return Manifest(entries, reusable.files_for(reused)), arrays

    def _intact(self, reusable: Manifest, digests: set[str]) -> list[Entry]:
        """The stored arrays with these digests. One that is damaged is left out, and so is written again."""
        entries = [entry for entry in reusable.entries if entry.digest in digests]
        damaged = _integrity.damaged(self._team, self._folder.step(self._step), reusable.files_for(entries))
        bad = {(store, array_of(file)) for store, file in damaged}
        return [entry for entry in entries if not bad & {(entry.store, entry.name), (entry.store, None)}]

    def _finish(self, draft: Manifest, writing: _storage.Writing) -> None:
        def checksums(files: list[Place]) -> dict[str, Checksum]:
            names = [posixpath.relpath(file.path, writing.store.path) for file in files]
            return dict(zip(names, _integrity.checksums(files), strict=True))

        def commit(everyone: list[dict[str, Any]]) -> None:
            files = {name: Checksum(*sums) for own in everyone for name, sums in own.items()}
            if writing.arrays:
                draft.files[self._store] = files | checksums(writing.finish([writing.store / name for name in files]))
            self._lease.require_held()
            if not self._policy.replace and self._folder.has(self._step):
                raise OSError(errno.EEXIST, "another job has saved that step meanwhile. Give each job its own folder")
            self._folder.commit(self._step, draft, self._token)
            _retention.forget_oldest(self._folder, self._step, self._policy.max_checkpoints, self._policy.resumed)

        try:
            self._team.decide(checksums(writing.write(self._team.check)) if writing.arrays else {}, commit)
        except BaseException as error:
            self._team.report(error)  # before cleaning up, which is slow if the storage is failing
            raise
