"""One save: a part that needs the caller's arrays, and a part that runs in the background."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from optaxext.checkpoint import _hosts, _integrity, _storage
from optaxext.checkpoint._folder import Folder, new_store
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._manifest import Manifest, array_of
from optaxext.checkpoint._unfused import without_stacks
from optaxext.checkpoint._values import Entry, encode, unusable

# An array that has stayed the same is in the latest step. The others serve if that one is damaged.
_SEARCHED_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Policy:
    max_checkpoints: int | None
    compress: bool
    incremental: bool


def savable_leaves(tree: Any) -> dict[Key, Any]:
    """Raises unless every leaf of `tree` can be saved."""
    leaves = Keyed.of(without_stacks(tree)).leaves
    reasons = [f"{key} {why}" for key, leaf in leaves.items() if (why := unusable(leaf, needs_value=True))]
    if reasons:
        raise ValueError("The tree cannot be saved:\n  " + "\n  ".join(reasons))
    return leaves


def start_save(
    folder: Folder, step: int, leaves: Mapping[Key, Any], policy: Policy, resumed: int | None
) -> Callable[[], None]:
    """Takes what it needs of `leaves`, and returns the rest of the work."""
    policy = dataclasses.replace(policy, incremental=policy.incremental and folder.can_share())
    if _hosts.is_primary() and folder.is_link(step):
        folder.forget(step)
    token = _hosts.shared_token()
    store = new_store(token, shared=policy.incremental)
    path = folder.store_path(step, store)
    with contextlib.ExitStack() as stack:
        if _hosts.is_primary():
            stack.callback(folder.sweep)
        folder.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(folder.in_use())
        draft, arrays = _draft(folder, step, store, leaves, policy.incremental)
        for parent in (folder.step_path(step), path.parent) if _hosts.is_primary() else ():
            parent.mkdir(exist_ok=True)
        wait = None
        if arrays:
            wait = _storage.start_writing(path, arrays, compress=policy.compress, separable=policy.incremental)
        cleanup = stack.pop_all()

    def finish() -> None:
        try:
            with cleanup:
                if wait:
                    wait()
                if _hosts.is_primary():
                    written = {store: _integrity.checksums(path)} if arrays else {}
                    folder.commit(step, Manifest(draft.entries, draft.files | written))
                    _forget_oldest(folder, step, policy.max_checkpoints, resumed)
        finally:
            _hosts.barrier(token)
        if not (_hosts.is_primary() or _is_committed(folder, step, draft)):
            raise OSError("process 0 did not commit it, or does not see the same folder as this process")

    return finish


def _draft(
    folder: Folder, step: int, store: str, leaves: Mapping[Key, Any], incremental: bool
) -> tuple[Manifest, dict[str, Any]]:
    """The manifest, but for the files of the new store, and the arrays to put in that."""
    encoded = [encode(key, leaf) for key, leaf in leaves.items()]
    large = {entry.key: data for entry, data in encoded if data is not None}
    digests = dict(zip(large, _integrity.digests(list(large.values())), strict=True)) if incremental else {}
    reused = _reusable(folder, step, set(digests.values()))
    places = {entry.digest: (entry.store, entry.name) for entry in reused.entries}
    entries: list[Entry] = []
    arrays: dict[str, Any] = {}
    for entry, data in encoded:
        if data is not None:
            digest, name = digests.get(entry.key), f"a{len(arrays)}"
            if digest is None or digest not in places:
                arrays[name], places[digest] = data, (store, name)
            entry = dataclasses.replace(entry, store=places[digest][0], name=places[digest][1], digest=digest)
        entries.append(entry)
    return Manifest(entries, reused.files), arrays


def _reusable(folder: Folder, step: int, digests: set[str]) -> Manifest:
    """The arrays with these digests in the kept steps. One that is damaged is left out, and so is written again."""
    known = Manifest([], {})
    unseen = set(digests)
    for earlier in reversed([own for own in folder.steps() if digests and not folder.is_link(own)][-_SEARCHED_STEPS:]):
        with contextlib.suppress(OSError, ValueError):
            manifest = folder.manifest(earlier)
            entries = [entry for entry in manifest.entries if entry.digest in unseen]
            unseen -= {entry.digest for entry in entries}
            known.entries.extend(entries)
            for store, files in manifest.files_for(entries).items():
                known.files.setdefault(store, {}).update(files)
    bad = {(store, array_of(file)) for store, file in _integrity.damaged(folder.path / "any step", known.files)}
    intact = [entry for entry in known.entries if not bad & {(entry.store, entry.name), (entry.store, None)}]
    return Manifest(intact, known.files_for(intact))


def _forget_oldest(folder: Folder, saved: int, keep: int | None, resumed: int | None) -> None:
    """Later steps are of a run that this one has gone back on. They do not count, and keep the step it went back to."""
    steps = folder.steps()
    for step in [step for step in steps if step <= saved][:-keep] if keep else ():
        if step != resumed or steps[-1] == saved:
            folder.forget(step)


def _is_committed(folder: Folder, step: int, draft: Manifest) -> bool:
    """Scalars may differ between processes, so only the places of arrays are compared."""
    if step not in folder.steps():
        return False
    return {entry.store for entry in folder.manifest(step).entries} == {entry.store for entry in draft.entries}
