"""What a restore does where the optimizer has changed since the save: the rules for each type of state.

Types go by name, as they do in the manifest.
"""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from optaxext._math.spikes import BLANK
from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._values import Entry, is_abstract, misfit

Saved = Mapping[Key, Entry]

_INJECTED = ("InjectStatefulHyperparamsState", "InjectHyperparamsState")
# Nothing that was learned is lost if one of these is added. Nor is it for any wrapper that keeps only scalars.
_START_FRESH = {
    *("AccumulateState", "SkipSpikesState", "GroupState", "PlateauState", "ScaleByWarmupState"),
    *("KahanSummationState", "StochasticRoundingState", "MultiStepsState", "ZeroNansState", "ApplyEvery", *_INJECTED),
}
# They tell of the latest update, and no later one reads them.
_RATE_RECORDS = (("GroupState", "learning_rate"), ("AdafactorState", "learning_rate"))
# States whose `count` is read by a schedule, and then others whose `count` is the number of steps, best first.
_SCHEDULE_CLOCKS = ("GroupState", "ScaleByScheduleState", "WeightDecaySchedule", *_INJECTED)
_OTHER_CLOCKS = (
    *("FactoredMomentsState", "FactoredState", "ScaleByAdamState", "ScaleByAmsgradState", "ScaleByBeliefState"),
    *("ScaleByLionState", "ScaleByNovogradState", "ScaleByRmsWithCountState", "ScaleByAdemamixState", "MuonState"),
)
_START_AT_ZERO = {
    *(_START_FRESH - {"PlateauState", "ScaleByWarmupState", *_INJECTED}),
    *_OTHER_CLOCKS,
    *("AdafactorState", "ScaleByScheduleState", "TraceState"),
}
_FIRST_VALUES = {
    ("GroupState", "rate_scale"): 1.0,
    ("GroupState", "multiplier"): 1.0,
    ("SkipSpikesState", "accepted_norms"): BLANK,
    ("SkipSpikesState", "rejected_norms"): BLANK,
    ("ApplyIfFiniteState", "last_finite"): True,
    ("ApplyIfFiniteState", "notfinite_count"): 0,
    ("ApplyIfFiniteState", "total_notfinite"): 0,
    ("ScaleByWarmupState", "count"): 0,
    ("ScaleByWarmupState", "factor"): 0.0,
    ("ScaleByWarmupState", "complete"): False,
}


def outdated(saved: Saved, leaves: Mapping[Key, Any]) -> set[Key]:
    """The keys, old and new, of parts whose layout follows a setting that has changed. Such a part starts again."""
    old: dict[Any, dict[Key, Any]] = collections.defaultdict(dict)
    new: dict[Any, dict[Key, Any]] = collections.defaultdict(dict)
    for parts, source in ((old, saved), (new, leaves)):
        for key, value in source.items():
            if part := _part(key):
                parts[key.owner, part][key] = tuple(getattr(value, "shape", ()))
    keys: set[Key] = set()
    for owner, part in {*old, *new}:
        before, after = old[owner, part], new[owner, part]
        if part == "buffer" and before and not after:
            # A window of 1 has no buffer, so it cannot go on with one that is half full.
            keys |= {*before, *(key for key in leaves if key.owner == owner and key.field == "window")}
        elif before != after and not (part == "buffer" and before):
            keys |= {*before, *after}
    return keys


def newcomers(saved: Saved, like: Keyed) -> set[Key]:
    """The keys that may start fresh whatever `missing` says."""
    leaves, known = like.leaves, {key.owner for key in saved}
    with_arrays = {key.owner for key, leaf in leaves.items() if getattr(leaf, "shape", ())}

    def is_new_wrapper(key: Key) -> bool:
        is_light = key.state in like.wrappers and key.owner not in with_arrays
        return key.owner not in known and (key.state in _START_FRESH or is_light)

    return {key for key in leaves if key.state and (is_new_wrapper(key) or is_record(key) or _is_setting(key))}


def settings(saved: Saved, leaves: Mapping[Key, Any]) -> tuple[set[Key], list[str]]:
    """The keys whose values are settings, and so come from `like`; and a note of each that a user may have set."""
    scheduled = {(key.owner, key.path.partition("/")[0]) for key in leaves if key.field == "hyperparams_states"}
    values = {
        key: to_numpy(leaf)
        for key, leaf in leaves.items()
        if _is_setting(key) and not is_abstract(leaf) and (key.owner, key.path) not in scheduled
    }
    # Settings that are all zero come from `zeros_like`, not from an optimizer.
    real = {key.owner for key, value in values.items() if value.any()}
    keys = {key for key in values if key.owner in real}
    injected = [key for key in sorted(keys & saved.keys()) if key.state in _INJECTED]
    scalars = [key for key in injected if saved[key].text and not values[key].ndim]
    shown = {
        key: [f"{np.asarray(own).item():g}" for own in (values[key], saved[key].inline_value())] for key in scalars
    }
    return keys, [
        f"{key} is now {new}, and was {old} when saved. If your code sets it during the run, set it again, or restore "
        "into an abstract like."
        for key, (new, old) in shown.items()
        if new != old
    ]


def stand_in(key: Key, leaf: Any, saved: Saved) -> Entry | None:
    """A saved entry that says the same as this absent one: the group's step for a new schedule, or its latest rate."""
    sources: list[tuple[str, str]] = []
    is_nested_count = key.field == "hyperparams_states" and key.path.partition("/")[2] == "count"
    if key.state in _SCHEDULE_CLOCKS and (key.field == "count" or is_nested_count):
        sources = [(state, "count") for state in (*_SCHEDULE_CLOCKS, *_OTHER_CLOCKS)]
    elif (key.state, key.field) in _RATE_RECORDS:
        sources = list(_RATE_RECORDS)
    for source in sources:
        place = (key.root, key.group, *source)
        found = [entry for own, entry in saved.items() if (own.root, own.group, own.state, own.field) == place]
        if found:
            agree = len(found) == 1 or all(entry.text and entry.text == found[0].text for entry in found)
            return found[0] if agree and not misfit(found[0], leaf) else None
    return None


def first_value(key: Key) -> Any:
    """What `init` fills this leaf with, or None if only `init` knows."""
    if (key.state, key.field) in _FIRST_VALUES:
        return _FIRST_VALUES[key.state, key.field]
    return 0 if key.state in _START_AT_ZERO else None


def is_record(key: Key) -> bool:
    return (key.state, key.field) in _RATE_RECORDS or _part(key) == "readings"


def lost_windows(skipped: list[Entry]) -> list[str]:
    """A note of each half-filled accumulation window among entries that are not restored."""
    sizes = (("AccumulateState", "window", "size"), ("MultiStepsState", "mini_step", ""))
    return [
        f'A half-filled window of {entry.inline_value()} micro-batches in group "{entry.key.group}" is lost.'
        for entry in skipped
        if (entry.key.state, entry.key.field, entry.key.path) in sizes and entry.text and entry.inline_value()
    ]


def _is_setting(key: Key) -> bool:
    return (key.state, key.field) == ("PlateauState", "settings") or (
        key.state in _INJECTED and key.field == "hyperparams"
    )


def _part(key: Key) -> str | None:
    if key.state == "SkipSpikesState" and key.field.endswith("_norms"):
        return "norms"
    if key.state != "AccumulateState":
        return None
    first = key.field if key.field == "buffer" else key.path.partition("/")[0]
    return first if first in ("buffer", "rule", "readings") else None
