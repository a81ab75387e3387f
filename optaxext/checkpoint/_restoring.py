"""One restore: decide where each leaf comes from, report all that is wrong, check the files, and only then read."""

import contextlib
import dataclasses
import posixpath
import secrets
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optaxext.checkpoint import _changes, _integrity, _storage
from optaxext.checkpoint._folder import Folder
from optaxext.checkpoint._hosts import Team, is_primary
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._leases import Lease
from optaxext.checkpoint._manifest import Manifest, array_of
from optaxext.checkpoint._new_parameters import restarted_corrections
from optaxext.checkpoint._places import Place
from optaxext.checkpoint._renaming import new_keys
from optaxext.checkpoint._repeats import align, kind_of
from optaxext.checkpoint._unfused import stacked_like, without_stacks
from optaxext.checkpoint._values import Entry, decode, is_abstract, misfit, place, target_sharding, unusable

_LISTED_EXTRAS = 40


@dataclasses.dataclass
class _Plan:
    found: dict[Key, Entry] = dataclasses.field(default_factory=dict)
    fresh: dict[Key, Any] = dataclasses.field(default_factory=dict)
    problems: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


def restore(
    team: Team, folder: Folder, step: int, like: Any, missing: str, rename: Mapping[str, str]
) -> tuple[Any, list[str]]:
    """The restored tree, and what to warn of."""
    manifest, keyed = folder.manifest(step), Keyed.of(without_stacks(like))
    leaves = keyed.leaves
    if reasons := [f"{key} {why}" for key, leaf in leaves.items() if (why := unusable(leaf, needs_value=False))]:
        raise ValueError("Nothing can be restored into like:\n  " + "\n  ".join(reasons))
    plan = _plan(manifest, keyed, missing, rename)
    if plan.problems:
        remedy = 'Pass missing="init" to start what is missing as it is in like, or rename={"old": "new"} if it moved.'
        lines = [*plan.problems, *plan.notes, *([remedy] if missing == "error" else [])]
        raise ValueError(f"Step {step} in {folder} does not fit like:\n  " + "\n  ".join(lines))
    with contextlib.ExitStack() as held:
        if is_primary():
            with contextlib.suppress(OSError):  # a reader may have no right to write
                held.enter_context(Lease(folder.place, secrets.token_hex(8), map(posixpath.basename, manifest.files)))
        _require_intact(team, folder, step, manifest, list(plan.found.values()))
        values = _read(folder.step(step).resolved(), manifest, plan.found, leaves) | plan.fresh
        team.decide(None)  # the lease lasts until all have read
    values |= restarted_corrections(values, plan.fresh)
    return jax.tree.map(_place_value, like, stacked_like(like, keyed.holding(values))), plan.notes


def _plan(manifest: Manifest, like: Keyed, missing: str, rename: Mapping[str, str]) -> _Plan:
    leaves = like.leaves
    renamed = new_keys([entry.key for entry in manifest.entries], leaves, rename)
    aligned, ambiguous = align(renamed.values(), leaves)
    saved = {aligned[renamed[entry.key]]: entry for entry in manifest.entries}
    outdated, (settings, notes) = _changes.outdated(saved, leaves), _changes.settings(saved, leaves)
    may_start = outdated | _changes.newcomers(saved, like)

    plan = _Plan(problems=list(ambiguous.values()), notes=notes)
    for key, leaf in leaves.items():
        if kind_of(key) in ambiguous:
            continue
        entry = None if key in outdated or key in settings else saved.get(key) or _changes.stand_in(key, leaf, saved)
        if entry is not None:
            plan.found[key] = entry
            plan.problems += [f"{key} {why}"] if (why := misfit(entry, leaf)) else []
        elif key not in may_start and missing == "error":
            plan.problems.append(f"{key} is missing")
        elif not is_abstract(leaf):
            plan.fresh[key] = leaf
        elif (first := _changes.first_value(key)) is not None:
            plan.fresh[key] = np.full(leaf.shape, first, leaf.dtype)
        else:
            plan.problems.append(f"{key} is missing, and abstract in like: pass its first value there")
    unused = [key for key in saved if (key not in leaves or key in outdated) and kind_of(key) not in ambiguous]
    plan.notes += _skipping_notes([saved[key] for key in unused if not _changes.is_record(key)])
    return plan


def _skipping_notes(skipped: list[Entry]) -> list[str]:
    if not skipped:
        return []
    more = f"; and {len(skipped) - _LISTED_EXTRAS} more" if len(skipped) > _LISTED_EXTRAS else ""
    listed = "; ".join(str(entry.key) for entry in skipped[:_LISTED_EXTRAS])
    return [f"Extra entries of the checkpoint are skipped: {listed}{more}.", *_changes.lost_windows(skipped)]


def _require_intact(team: Team, folder: Folder, step: int, manifest: Manifest, entries: list[Entry]) -> None:
    holders = {(entry.store, entry.name): f", which holds {entry.key}" for entry in entries}
    own = folder.step(step).resolved()
    damaged = _integrity.damaged(team, own, manifest.files_for(entries))
    absent = sorted({store for store, _ in damaged if "/" in store and not (own / store).children()})
    lines = [
        f"{what}: {own / store / file}{holders.get((store, array_of(file)), '')}"
        for (store, file), what in damaged.items()
        if store not in absent
    ]
    others = [other for other in folder.steps() if other != step] if damaged else []
    remedy = f"Pass another step: one of {others}." if others else "There is no other step."
    if absent and not lines:
        raise ValueError(
            f"Step {step} is incremental, and keeps arrays in {', '.join(str(own / store) for store in absent)}, which "
            f"is not there. If you copied the step alone, copy shared/ from beside it too. {remedy}"
        )
    if lines := lines + [f"missing: {own / store}" for store in absent]:
        raise ValueError(f"Step {step} is damaged, so nothing was loaded:\n  " + "\n  ".join([*lines, remedy]))


def _read(step: Place, manifest: Manifest, found: Mapping[Key, Entry], leaves: Mapping[Key, Any]) -> dict[Key, Any]:
    stored: dict[Key, Any] = {}
    for store, files in manifest.files_for(list(found.values())).items():
        keys = [key for key, entry in found.items() if entry.store == store]
        wanted = [(str(found[key].name), target_sharding(leaves[key])) for key in keys]
        stored.update(
            zip(keys, _storage.read(step / store, wanted, is_database="manifest.ocdbt" in files), strict=True)
        )
    return {key: decode(entry, stored.get(key)) for key, entry in found.items()}


def _place_value(like: Any, value: Any) -> Any:
    return like if callable(like) else place(like, value)
