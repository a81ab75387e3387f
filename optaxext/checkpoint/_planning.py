"""Where each leaf of `like` comes from, and all that does not fit. Nothing is read to decide it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from optaxext._migrations import values as migrations
from optaxext.checkpoint import _changes
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._regrouping import regrouped
from optaxext.checkpoint._repeats import align, kind_of
from optaxext.checkpoint._resizing import Resize, find_resizes
from optaxext.checkpoint._values import Entry, is_abstract, misfit, unusable


@dataclasses.dataclass
class RestorePlan:
    found: dict[Key, Entry] = dataclasses.field(default_factory=dict)
    fresh: dict[Key, Any] = dataclasses.field(default_factory=dict)
    resizes: list[Resize] = dataclasses.field(default_factory=list)
    conversions: list[Resize] = dataclasses.field(default_factory=list)  # of what an earlier version stored
    sources: dict[Key, Entry] = dataclasses.field(default_factory=dict)  # of `resizes` and `conversions`
    constants: set[Key] = dataclasses.field(default_factory=set)  # injected ones in `found`, which `like` sets too
    skipped: dict[Key, Entry] = dataclasses.field(default_factory=dict)
    problems: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    migration_notes: list[str] = dataclasses.field(default_factory=list)


def make_plan(
    entries: Mapping[Key, Entry],
    like: Keyed,
    missing: str,
    *,
    known: Mapping[Key, Any] | None = None,
    keep_settings: bool = False,
    resize: bool = False,
    may_predate_0_3: bool = False,
) -> RestorePlan:
    """`entries` are under the names that they have now. With `keep_settings`, settings come from them too.

    `known` has values for leaves that they lack.
    """
    leaves = like.leaves
    if reasons := [f"{key} {why}" for key, leaf in leaves.items() if (why := unusable(leaf, needs_value=False))]:
        raise ValueError("Nothing can be restored into like:\n  " + "\n  ".join(reasons))
    moved, notes = regrouped(entries, leaves)
    aligned, ambiguous = align(moved, leaves)
    saved = {aligned[key]: entry for key, entry in moved.items()}
    migration = migrations.migrate(saved, like, may_predate_0_3=may_predate_0_3)
    outdated = _changes.outdated(saved, leaves)
    settings, constants = (set(), set()) if keep_settings else _changes.settings(saved, leaves)
    from_like = outdated | settings | migration.fresh
    may_start = from_like | _changes.newcomers(saved, like)

    plan = RestorePlan(fresh=dict(known or {}), conversions=migration.conversions, constants=constants)
    plan.problems, plan.notes, plan.migration_notes = list(ambiguous.values()), notes, migration.notes
    if resize:
        usable = {key: entry for key, entry in migration.untouched(saved).items() if key not in from_like}
        plan.resizes = find_resizes(usable, migration.untouched(leaves), plan.problems)
    targets: set[Key] = set()
    for change in (*plan.resizes, *plan.conversions):
        plan.sources |= {key: saved[key] for key in change.sources}
        targets.update(change.targets)
    for key, leaf in leaves.items():
        if key in targets:
            _check_dtype(plan, key, leaf, saved.get(key))
        elif key not in plan.fresh and kind_of(key) not in ambiguous:
            entry = None if key in from_like else saved.get(key) or _changes.stand_in(key, leaf, saved)
            _add_leaf(plan, key, leaf, entry, may_start=key in may_start or missing == "init")

    accounted_for = (leaves.keys() - outdated) | migration.dropped
    used = {entry for key, entry in saved.items() if key in accounted_for or kind_of(key) in ambiguous}
    plan.skipped = _skipped(plan, entries, used)
    return plan


def _check_dtype(plan: RestorePlan, key: Key, leaf: Any, entry: Entry | None) -> None:
    """A leaf that is resized or converted may change its shape, but must fit in every other way."""
    if entry is not None and (why := misfit(dataclasses.replace(entry, shape=leaf.shape), leaf)):
        plan.problems.append(f"{key} {why}")


def _skipped(plan: RestorePlan, entries: Mapping[Key, Entry], used: set[Entry]) -> dict[Key, Entry]:
    """The stored entries that the restore loses."""
    # A clock that another group has taken over is not lost.
    taken_over = {entry for key, entry in plan.found.items() if key.group != entry.key.group}
    used = used | taken_over | set(plan.sources.values())
    return {key: entry for key, entry in entries.items() if entry not in used and not _changes.is_expendable(entry.key)}


def _add_leaf(plan: RestorePlan, key: Key, leaf: Any, entry: Entry | None, *, may_start: bool) -> None:
    if entry is not None:
        plan.found[key] = entry
        if (why := misfit(entry, leaf)) and not _changes.is_rounded_constant(entry, leaf):
            plan.problems.append(f"{key} {why}")
    elif not may_start:
        plan.problems.append(f"{key} is missing")
    elif not is_abstract(leaf):
        plan.fresh[key] = leaf
    elif (first := _changes.first_value(key)) is not None:
        plan.fresh[key] = np.full(leaf.shape, first, leaf.dtype)
    else:
        plan.problems.append(f"{key} is missing, and abstract in like: pass its first value there")
