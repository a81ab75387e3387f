"""What earlier versions stored, as today's optimizers need it. `restore` and `upgrade` both come here.

Version 0.2.0 opened every state of 0.1.0 as it was. Version 0.3.0 changed these:

- `average_weights` debiases, and keeps a total share for each parameter.
- `normuon`, `sinkgd` and a config's `muon` guess no role from a name, so a parameter may now get the other rule.
- `came` factors narrow matrices, and a model's inferred axes take the place of a default that misread it.
- `accumulate` has a field for its groups' shares of the open window, and a nested one needs no unit of weight.

A migration goes by what is stored and what is wanted, since a raw state does not say which version made it.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from optaxext._migrations import accumulators
from optaxext._tree.factors import Shape
from optaxext._tree.parts import path_of_part
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._refactoring import refactoring
from optaxext.checkpoint._resizing import Resize, reblockings
from optaxext.checkpoint._values import Entry

Shapes = Mapping[Key, Shape]

_MOMENTS = "FactoredMomentsState"
_MATRIX_RULES = ("NorMuonState", "SinkGDState")
# The states whose arrays are laid out by `axes`.
_BY_AXES = (_MOMENTS, "AdafactorState", "Int8AdafactorState", "CameState", "NorMuonState", "ClipByHistoryState")
_DOUBTS = ("doubt_rows", "doubt_cols")
_SOON_RELEARNED = ("neurons", "mean_rms", "seen")


@dataclasses.dataclass
class Migration:
    """Today's keys come from `conversions` or start `fresh`. The stored keys in `dropped` have no use any more."""

    conversions: list[Resize] = dataclasses.field(default_factory=list)
    fresh: set[Key] = dataclasses.field(default_factory=set)
    dropped: set[Key] = dataclasses.field(default_factory=set)
    notes: list[str] = dataclasses.field(default_factory=list)

    def untouched(self, values: Mapping[Key, Any]) -> dict[Key, Any]:
        taken = self.fresh | self.dropped | {key for own in self.conversions for key in (*own.sources, *own.targets)}
        return {key: value for key, value in values.items() if key not in taken}


def migrate(saved: Mapping[Key, Entry], like: Keyed, *, may_predate_0_3: bool) -> Migration:
    """Since 0.3.0, roles and axes differ only if the user changed them, and then a restore refuses."""
    old = {key: entry.shape for key, entry in saved.items()}
    new = {key: tuple(getattr(leaf, "shape", ())) for key, leaf in like.leaves.items()}
    migration = Migration()
    _add_total_shares(migration, saved, new)
    if may_predate_0_3:
        for step in (_restart_changed_roles, _split_into_parts, _refactor_moments, _follow_other_axes):
            step(migration, old, new)
        accumulators.migrate(migration, saved, like)
    return migration


def _add_total_shares(migration: Migration, saved: Mapping[Key, Entry], new: Shapes) -> None:
    """With a share of 1 an average goes on exactly as it would have. Before the first step it has none."""
    counts = [entry for key, entry in saved.items() if key.field == "count" and entry.text]
    share = float(any(np.any(entry.inline_value()) for entry in counts))
    for key in new:
        if key.field == "total_share" and key not in saved and key._replace(field="average") in saved:
            migration.conversions.append(Resize([], [key], lambda: [np.array(share)]))


def _restart_changed_roles(migration: Migration, old: Shapes, new: Shapes) -> None:
    """Neither rule has a use for the other's state, so a parameter that changes rules starts its own again."""
    before, after = _slots_of_matrix_rules(old), _slots_of_matrix_rules(new)
    # Under SinkGD, a matrix is a parameter that has no state.
    sinkgd = {key.scope for key in old if key.state == "SinkGDState" and key in new}
    remedies = []
    for scope, path in sorted(before.keys() | after.keys()):
        stored, wanted = before.get((scope, path), []), after.get((scope, path), [])
        if (scope in sinkgd or (stored and wanted)) and _is_matrix(stored) != _is_matrix(wanted):
            migration.dropped.update(stored)
            migration.fresh.update(wanted)
            remedies.append(f'{"select" if _is_matrix(stored) else "leave out"} "{path}"')
    if remedies:
        migration.notes.append(
            "Some parameters had another role when this state was stored, so the optimizer starts afresh on them. "
            f"To go on as before, have its matrices= {', '.join(remedies)}."
        )


def _slots_of_matrix_rules(shapes: Shapes) -> dict[tuple[Key, str], list[Key]]:
    """By optimizer and parameter. Optax's Muon is a partition into the groups "muon" and "adam"."""
    ours = {key.scope for key in shapes if key.state in _MATRIX_RULES}
    muons = {_around_muon(key) for key in shapes if key.state == "MuonState"}
    slots = collections.defaultdict(list)
    for key in shapes:
        if not key.is_per_parameter:
            continue
        if key.scope in ours and key.state in (_MOMENTS, *_MATRIX_RULES):
            is_part = path_of_part(key.path) is not None and not _parameter_shapes(key.path, shapes)
            slots[key.scope, str(path_of_part(key.path)) if is_part else key.path].append(key)
        elif key.state in ("MuonState", "ScaleByAdamState") and _around_muon(key) in muons:
            slots[_around_muon(key), key.path].append(key)
    return slots


def _around_muon(key: Key) -> Key:
    return Key(key.root, key.group.removesuffix("muon").removesuffix("adam") + "*")


def _parameter_shapes(path: str, shapes: Shapes) -> list[Shape]:
    """Those of the leaves outside any state that may be this parameter."""
    return [shape for key, shape in shapes.items() if not key.state and f"/{key.path}".endswith(f"/{path}")]


def _is_matrix(slots: list[Key]) -> bool:
    return not any(key.state in (_MOMENTS, "ScaleByAdamState") for key in slots)


def _split_into_parts(migration: Migration, old: Shapes, new: Shapes) -> None:
    """Inferred axes step each part of a fused kernel by itself. Its state is cut up, or else starts again."""
    stored, parts = collections.defaultdict(list), collections.defaultdict(list)
    for key in migration.untouched(old):
        if key.state in _BY_AXES and key not in new:
            stored[key.scope, key.path].append(key)
    for key in migration.untouched(new):
        if key.state in _BY_AXES and key not in old and (whole := path_of_part(key.path)) is not None:
            parts[key.scope, whole].append(key)
    for place in sorted(stored.keys() & parts.keys()):
        pieces = collections.defaultdict(list)
        for key in sorted(parts[place], key=lambda own: int(own.path.rpartition("/")[2])):
            pieces[key._replace(path=place[1])].append(key)
        cuts = {key: _cut(old[key], [new[own] for own in pieces[key]]) for key in stored[place] if key in pieces}
        is_coded = any(key.field.endswith("_codes") for key in pieces)
        if pieces.keys() == set(stored[place]) and all(cuts.values()) and not is_coded:
            migration.conversions += [Resize([key], pieces[key], cut) for key, cut in cuts.items()]
        else:
            migration.dropped.update(stored[place])
            migration.fresh.update(key for key in parts[place] if key.field not in _DOUBTS)
            migration.conversions += [_level_doubt([], key, new) for key in parts[place] if key.field in _DOUBTS]
            migration.notes.append(f'"{place[1]}" is now stepped in parts, so the optimizer starts afresh there.')


def _cut(shape: Shape, pieces: list[Shape]) -> Any:
    """A function from an array to its pieces, or None. An array that lacks the split axis serves every piece."""
    if all(piece == shape for piece in pieces):
        return lambda array: [array] * len(pieces)
    for axis in range(len(shape)):
        sizes = [piece[axis] for piece in pieces if len(piece) == len(shape)]
        if sum(sizes) == shape[axis] and pieces == [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]:
            return functools.partial(np.split, indices_or_sections=np.cumsum(sizes)[:-1], axis=axis)
    return None


def _refactor_moments(migration: Migration, old: Shapes, new: Shapes) -> None:
    """Second moments keep their values where they are now factored, or factored over other axes."""
    stored, wanted = migration.untouched(old), migration.untouched(new)
    for anchor in dict.fromkeys(key._replace(field="rows") for key in wanted if key.state == _MOMENTS and key.path):
        keys = [anchor._replace(field=field) for field in ("rows", "cols", "full")]
        sources, targets = [key for key in keys if key in stored], [key for key in keys if key in wanted]
        before, after = [old[key] for key in sources], [new[key] for key in targets]
        if not sources or before == after:
            continue
        if (convert := refactoring(before, after, _parameter_shapes(anchor.path, new))) is None:
            continue
        migration.conversions.append(Resize(sources, targets, convert))
        doubts = [anchor._replace(state="CameState", field=field) for field in _DOUBTS]
        old_doubts = [key for key in doubts if key in stored]
        migration.dropped.update(key for key in old_doubts if key not in wanted)
        migration.conversions += [_level_doubt(old_doubts[:1], key, new) for key in doubts if key in wanted]


def _level_doubt(sources: list[Key], target: Key, new: Shapes) -> Resize:
    """CAME divides by the root of its doubt, so at 1 it steps as it did without any, and at 0 far too far."""
    return Resize(sources, [target], lambda doubt=1.0: [np.full(new[target], np.mean(doubt))])


def _follow_other_axes(migration: Migration, old: Shapes, new: Shapes) -> None:
    """What else follows `axes`: the blocks of coded momentum, and statistics for each neuron or layer."""
    wanted = migration.untouched(new)
    shared = [key for key in wanted if key.state in _BY_AXES and key in old]
    migration.conversions += reblockings([key for key in shared if old[key] == new[key]], old, new)
    outdated = {key for key in shared if key.field in _SOON_RELEARNED and old[key] != new[key]}
    migration.dropped |= outdated
    migration.fresh |= outdated
