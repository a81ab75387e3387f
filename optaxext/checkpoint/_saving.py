"""One save: a part that needs the caller's arrays, and a part that runs in the background.

1. Process 0 writes a lease, which lists the new store and the shared stores that the step may build on.
2. Each process writes its shards into the store, which has a new random name, and flushes and checksums its files.
3. Process 0 copies any steps that are in the way to a `set_aside` folder.
4. It writes the manifest, which creates the step or replaces it. In a bucket that is one upload. On a file system it is
   a draft with a random name that is flushed and renamed, or written in place if files cannot be renamed.
5. The manifests of steps that were set aside, and of the run's steps beyond `max_checkpoints`, are deleted, and then
   the lease. A step stays unless a later one of its run is no worse, leaf by leaf, in `nonfinite`.
6. Data that nothing needs is deleted.

A crash at any point leaves only data that nothing refers to, or a copy.
"""

import contextlib
import dataclasses
import errno
import posixpath
import secrets
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from optaxext.checkpoint import _health, _integrity, _manifest, _retention, _runs, _storage
from optaxext.checkpoint._folder import Folder, is_link
from optaxext.checkpoint._hosts import Team, is_primary
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._leases import Lease
from optaxext.checkpoint._manifest import SHARED, Checksum, Manifest, array_of
from optaxext.checkpoint._places import Place, in_parallel
from optaxext.checkpoint._set_aside import copy_aside
from optaxext.checkpoint._unfused import without_stacks
from optaxext.checkpoint._values import Entry, encode, unusable

# An array that has stayed the same is in the latest step. The others serve if that one is damaged.
_SEARCHED_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Policy:
    max_checkpoints: int | None
    compress: bool
    incremental: bool
    force: bool = False


def savable_leaves(tree: Any) -> dict[Key, Any]:
    """Raises unless every leaf of `tree` can be saved."""
    leaves = Keyed.of(without_stacks(tree)).leaves
    reasons = [f"{key} {why}" for key, leaf in leaves.items() if (why := unusable(leaf, needs_value=True))]
    if reasons:
        raise ValueError("The tree cannot be saved:\n  " + "\n  ".join(reasons))
    return leaves


class Save:
    """Every process makes one, and starts it. Process 0 moves `position` on once the step is stored."""

    def __init__(self, team: Team, folder: Folder, step: int, policy: Policy, position: _runs.Position) -> None:
        self._team, self._folder, self._step, self._policy, self._position = team, folder, step, policy, position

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
        nonfinite = self._nonfinite_now(encoded)
        self._team.decide(None)  # so that all fail in this call if one does
        return lambda: self._finish(draft, writing, nonfinite)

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
        self._was_there = folder.has(self._step)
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

    def _nonfinite_now(self, encoded: list[tuple[Entry, Any]]) -> dict[str, str]:
        """Among the leaves that the background may not see: scalars, and arrays that may be stored already."""
        parts = {}
        for entry, data in encoded:
            if data is None and entry.kind != "key" and entry.dtype not in ("str", "bytes"):
                parts[entry.key] = [entry.inline_value()]
            elif data is not None and self._is_shared:
                parts[entry.key] = [part for _, part in _integrity.local_parts(data)]
        return _health.nonfinite_leaves(parts)

    def _finish(self, draft: Manifest, writing: _storage.Writing, nonfinite: dict[str, str]) -> None:
        def checksums(files: list[Place]) -> dict[str, Checksum]:
            names = [posixpath.relpath(file.path, writing.store.path) for file in files]
            return dict(zip(names, _integrity.checksums(files), strict=True))

        def commit(everyone: list[Any]) -> None:
            files = {name: Checksum(*sums) for own, _ in everyone for name, sums in own.items()}
            if writing.arrays:
                draft.files[self._store] = files | checksums(writing.finish([writing.store / name for name in files]))
            self._commit(dataclasses.replace(draft, nonfinite=_health.merged(own for _, own in everyone)))

        try:
            written = checksums(writing.write(self._team.check)) if writing.arrays else {}
            if not self._is_shared:
                names = {entry.key: entry.name for entry in draft.entries if entry.name}
                parts = {key: [part for _, part in writing.arrays[name].shards] for key, name in names.items()}
                nonfinite = nonfinite | _health.nonfinite_leaves(parts)
            self._team.decide([written, nonfinite], commit)
        except BaseException as error:
            self._team.report(error)  # before cleaning up, which is slow if the storage is failing
            raise

    def _commit(self, manifest: Manifest) -> None:
        """In process 0. Whatever is in the way is copied aside first, so a crash at any point loses no step."""
        folder, step = self._folder, self._step
        manifests = folder.manifests()
        if step in manifests and not (self._was_there or self._policy.force):
            raise OSError(errno.EEXIST, "another job has saved that step meanwhile. Give each job its own folder")
        run, abandoned, repeats = self._position.continuation(step, manifests, force=self._policy.force)
        manifest = dataclasses.replace(manifest, run=run, order=_runs.next_order(manifests))
        pinned = folder.pinned(list(manifests))
        in_the_way = set(abandoned) - pinned
        if step in manifests:
            must_stay = step in abandoned or step in pinned
            if must_stay or not self._may_replace(manifests[step], manifest, repeats):
                in_the_way.add(step)
        if in_the_way:
            steps = {other: manifests[other] for other in sorted(in_the_way)}
            copy_aside(folder, steps, self._store_place(self._store), self._token)
        self._lease.require_held()
        folder.commit(step, manifest, self._token)
        self._position.saved, self._position.restored = (step, run), {}
        _retention.forget(folder, sorted(in_the_way - {step}))
        run_steps = _runs.steps_of(run, manifests | {step: manifest})
        _retention.forget_oldest(folder, run_steps, step, self._policy.max_checkpoints)

    def _may_replace(self, old: Manifest | None, new: Manifest, repeats: bool) -> bool:
        """Unasked, only a step that the run saves once more, with the same leaves. A sound step is never spoilt."""
        if old is None:
            return self._policy.force
        has_same_leaves = [(own.key, own.shape) for own in old.entries] == [(own.key, own.shape) for own in new.entries]
        return (self._policy.force or (repeats and has_same_leaves)) and _health.is_as_sound(new, old)
