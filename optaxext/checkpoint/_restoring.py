"""One restore: decide where each leaf comes from, report all that is wrong, check the files, and only then read."""

import contextlib
import dataclasses
import functools
import logging
import posixpath
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from optaxext._protocol.clocks import RestartedRate
from optaxext._tree.states import find
from optaxext._wrappers.restart import restart_schedules
from optaxext.checkpoint import _changes, _extras, _integrity, _nnx_steps, _resizing, _schedules, _storage
from optaxext.checkpoint._folder import Folder
from optaxext.checkpoint._hosts import Team, is_primary
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._leases import Lease
from optaxext.checkpoint._manifest import Manifest, array_of
from optaxext.checkpoint._new_parameters import late_starts
from optaxext.checkpoint._options import RestoreOptions
from optaxext.checkpoint._places import Place
from optaxext.checkpoint._planning import RestorePlan, make_plan
from optaxext.checkpoint._renaming import new_keys
from optaxext.checkpoint._unfused import filled_in, without_stacks
from optaxext.checkpoint._values import Entry, decode, off_the_host, target_sharding

_LOG = logging.getLogger("optaxext.checkpoint")
_LISTED_EXTRAS = 10


@dataclasses.dataclass(frozen=True)
class Source:
    """Stored values. `read(entries, leaves)` gives each for its leaf, or whole and on the host if it has none."""

    name: str
    entries: list[Entry]
    read: Callable[[Mapping[Key, Entry], Mapping[Key, Any]], dict[Key, Any]]
    may_predate_0_3: bool
    step: int | None = None
    check: Callable[[list[Entry]], None] = lambda entries: None


def restore(
    team: Team, folder: Folder, step: int, manifest: Manifest, like: Any, options: RestoreOptions
) -> tuple[Any, list[str]]:
    """The restored tree, and what to warn of."""
    read = functools.partial(_read, folder.step(step).resolved(), manifest)
    check = functools.partial(_require_intact, team, folder, step, manifest)
    source = Source(f"Step {step} in {folder}", manifest.entries, read, manifest.order == 0, step, check)
    with contextlib.ExitStack() as held:
        if is_primary():
            with contextlib.suppress(OSError):  # a reader may have no right to write
                held.enter_context(Lease(folder.place, secrets.token_hex(8), map(posixpath.basename, manifest.files)))
        restored = assemble(source, like, options)
        team.decide(None)  # the lease lasts until all have read
    return restored


def assemble(source: Source, like: Any, options: RestoreOptions) -> tuple[Any, list[str]]:
    """`like` with the values of `source`, and what to warn of."""
    has_restarts = find(like, RestartedRate) or any(own.key.state == RestartedRate.__name__ for own in source.entries)
    template = _schedules.with_restart_fields(like) if has_restarts else like
    keyed = Keyed.of(without_stacks(template))
    renamed = new_keys([entry.key for entry in source.entries], keyed.leaves, options.rename)
    entries = {renamed[entry.key]: entry for entry in source.entries}
    plan = _checked_plan(source, entries, keyed, options)
    uncounted = _nnx_steps.uncounted_optimizers(Keyed.of(like), entries, source.step)
    tree = filled_in(template, keyed, _values(source, plan, keyed.leaves, options))
    tree = _schedules.without_unused_restarts(like, tree) if has_restarts else tree
    if options.schedules == "restart":
        tree = restart_schedules({"restored": tree})["restored"]
    elif options.schedules == "check" and (ended := _schedules.ended_schedules(like, tree)):
        remedy = 'Lengthen it, or pass schedules="restart" to read it from step 0, or schedules="keep" to accept it.'
        raise _misfit(source, [*ended, remedy])
    for optimizer, count in uncounted:
        _nnx_steps.set_step(optimizer, count)
    return tree, plan.notes + _extras.unused_state(plan.skipped, keyed.leaves)


def _checked_plan(source: Source, entries: Mapping[Key, Entry], like: Keyed, options: RestoreOptions) -> RestorePlan:
    known = _nnx_steps.missing_steps(like, entries, source.step)
    planned = functools.partial(
        make_plan, entries, like, options.missing, known=known, may_predate_0_3=source.may_predate_0_3
    )
    plan = planned(resize=options.resize)
    dropped = _extras.dropped_from_model(plan.skipped, entries, like.leaves) if options.extra == "error" else []
    if not plan.problems and not dropped:
        return plan
    lines = plan.problems + [f"{key} was saved, but has no place in like" for key in dropped[:_LISTED_EXTRAS]]
    if len(dropped) > _LISTED_EXTRAS:
        lines.append(f"and so it is with {len(dropped) - _LISTED_EXTRAS} more")
    lines += plan.notes + _extras.unused_state(plan.skipped, like.leaves)
    if dropped:
        lines.append('Pass extra="skip" to leave out those parts of the model, or rename={"old": "new"} if they moved.')
    raise _misfit(source, lines + _remedies(planned(resize=True), options))


def _values(source: Source, plan: RestorePlan, leaves: Mapping[Key, Any], options: RestoreOptions) -> dict[Key, Any]:
    source.check([*plan.found.values(), *plan.sources.values()])
    values = source.read(plan.found, leaves) | plan.fresh
    if options.hyperparams == "like":
        values |= {key: leaves[key] for key in plan.constants}
    elif options.hyperparams == "error" and (changed := _changes.changed_constants(plan.constants, values, leaves)):
        remedy = 'Pass hyperparams="saved" if the run set that as it went, or hyperparams="like" for the new value.'
        raise _misfit(source, [*changed, remedy])
    for change in (*plan.conversions, *plan.resizes):
        stored = source.read({key: plan.sources[key] for key in change.sources}, {})
        values |= _resizing.resized(change, stored, leaves)
    _log_changes(plan, leaves)
    old_shapes = {key: plan.sources[key].shape for own in plan.resizes for key in own.sources if key in leaves}
    grown = {key: shape for key, shape in old_shapes.items() if _resizing.has_grown(shape, leaves[key].shape)}
    return values | late_starts(values, plan.fresh, grown, restart_corrections=options.restart_corrections)


def _misfit(source: Source, lines: list[str]) -> ValueError:
    return ValueError(f"{source.name} does not fit like:\n  " + "\n  ".join(lines))


def _remedies(with_resizes: RestorePlan, options: RestoreOptions) -> list[str]:
    """Only those that would help."""
    remedies = []
    if with_resizes.resizes and not options.resize:
        remedies.append("Pass resize=True to restore what two shapes have in common, and take the rest from like.")
    if options.missing == "error" and any(problem.endswith(" is missing") for problem in with_resizes.problems):
        remedies.append(
            'Pass missing="init" to start what is missing as it is in like, or rename={"old": "new"} if it moved.'
        )
    return remedies


def _log_changes(plan: RestorePlan, leaves: Mapping[Key, Any]) -> None:
    if not is_primary():
        return
    for note in plan.migration_notes:
        _LOG.warning("%s", note)
    for resize in plan.resizes:
        before = " and ".join(str(plan.sources[key].shape) for key in resize.sources) or "nothing"
        for key in resize.targets:
            _LOG.warning("Resized %s from %s to %s.", key, before, leaves[key].shape)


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
    """An entry that has none of `leaves` arrives whole, on the host."""
    stored: dict[Key, Any] = {}
    for store, files in manifest.files_for(list(found.values())).items():
        keys = [key for key, entry in found.items() if entry.store == store]
        wanted = [(str(found[key].name), target_sharding(leaves.get(key))) for key in keys]
        arrays = _storage.read(step / store, wanted, is_database="manifest.ocdbt" in files)
        for key in keys:
            stored[key] = off_the_host(leaves.get(key), next(arrays))
    return {key: decode(entry, stored.get(key)) for key, entry in found.items()}
