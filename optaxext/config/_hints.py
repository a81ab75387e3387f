"""Hints for a key or a name that is not known: its spelling, its name here, or the place where it belongs.

Every hint is empty, or whole sentences with a space after them.
"""

import difflib
import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType

import optax

import optaxext
from optaxext import presets, schedules
from optaxext.config import _foreign_keys

_TOP_LEVEL_KEYS = (
    "dynamic_loss_scale",
    "schedule",
    "clip_norm",
    "accumulate",
    "groups",
    "plateau",
    "skip_spikes",
    "fuse",
    "clock",
)
_OPTIMIZERS = ("adafactor", "came", "normuon", "sinkgd")
_OPTAX_OPTIMIZERS = ("adamw", "sgd", "lion", "rmsprop", "adagrad")
_OPTAX_SCHEDULES = ("warmup_cosine_decay_schedule", "cosine_decay_schedule", "linear_schedule", "exponential_decay")


def spelling(written: str, known: Collection[str], cutoff: float = 0.6) -> str:
    """Suggests the one of `known` that is nearest to `written`, if any is near."""
    close = difflib.get_close_matches(written.lower()[:100], known, n=1, cutoff=cutoff)
    return f"Did you mean {close[0]!r}? " if close else ""


def hint_for_name(written: str, known: Collection[str]) -> str:
    """Suggests a name for a synonym, for a typo, or for one that holds a known name, as torch.optim.AdamW does."""
    last = written.rpartition(".")[2].lower()
    for pattern, name in _foreign_keys.SCHEDULE_NAMES.items():
        if name in known and re.search(rf"(?<![a-z])({pattern})(?![a-z])", last):
            return f"Did you mean {name!r}? "
    if typo := spelling(written, known, 0.85) or spelling(last, known, 0.85):
        return typo
    for word in last.split("_"):
        if word in known:
            return f"Did you mean {word!r}? "
    return spelling(last, known)


def hint_for_key(key: str, known: Collection[str]) -> str:
    """Says what to write for `key`, which is in lower case with underscores, in a place that takes the `known` keys."""
    if remedy := _look_up(key, _foreign_keys.OUTSIDE_THE_OPTIMIZER):
        return f"A config describes only the optimizer, so remove it. {remedy} "
    if re.fullmatch(_foreign_keys.FINAL_RATE, key):
        return _hint_for_final_rate(known)
    if re.fullmatch(_foreign_keys.NESTED_ARGUMENTS, key):
        return _hint_for_nesting(key, known)
    preset = _presets_that_take(key)
    if hint := _hint_for_renamed(key, known) or _hint_for_misplaced(key, known):
        return hint + preset
    return spelling(key, known, 0.8 if preset else 0.6) + preset


def is_schedule_key(key: str) -> bool:
    """Whether a setting that another library calls `key` belongs to a schedule here."""
    if re.fullmatch(_foreign_keys.FINAL_RATE, key):
        return True
    return _look_up(key, _foreign_keys.RENAMED).startswith("schedule")


def _hint_for_renamed(key: str, known: Collection[str]) -> str:
    place = _look_up(key, _foreign_keys.RENAMED)
    names = re.findall(r"\b\w+\b(?!\.)", place)  # the last part of each path, and some words that are no keys
    if here := [repr(name) for name in names if name in known]:
        return f"Did you mean {' and '.join(here)}? "
    # Inside an optimizer that has no b2, it would not help to say that b2 goes in the optimizer.
    is_in_place = key in names and not _is_level_of_groups(known)
    if not place or is_in_place:
        return ""
    return f"Our name for it is {place}. {_schedules_that_take(place)}"


def _hint_for_misplaced(key: str, known: Collection[str]) -> str:
    """Finds an argument that was written outside its optimizer or schedule, or a top-level key inside one."""
    if key in _TOP_LEVEL_KEYS:
        return "It goes at the top of the config. "
    if not _is_level_of_groups(known):
        return ""
    if key in ("select", "grad_weight"):
        return f"It goes in a group, as groups.NAME.{key}. "
    optimizers = _taking(key, optaxext, _OPTIMIZERS) + _taking(key, optax, _OPTAX_OPTIMIZERS)
    if optimizers:
        return f"It goes under optimizer, as in optimizer: {{name: {optimizers[0]}, {key}: ...}}. "
    takers = _taking(key, schedules, schedules.__all__) + _taking(key, optax, _OPTAX_SCHEDULES)
    if takers:
        return f"It goes under schedule, as in schedule: {{name: {takers[0]}, {key}: ...}}. "
    return ""


def _hint_for_nesting(key: str, known: Collection[str]) -> str:
    if key == "params" and "select" in known:  # as in PyTorch's parameter groups
        return "Did you mean 'select'? "
    if _is_level_of_groups(known):
        return "Arguments go beside the name, as in optimizer: {name: adamw, b2: 0.95}. "
    return f"Move what it holds up, beside name, and remove {key}. "


def _hint_for_final_rate(known: Collection[str]) -> str:
    meanings = _foreign_keys.FINAL_RATE_ARGUMENTS
    if "learning_rate" not in known:  # a schedule's arguments
        for name, meaning in meanings.items():
            if name in known:
                return f"Did you mean {name!r}? It gives the final rate {meaning}. "
    place = "schedule.min_ratio"
    return f"Our name for it is {place}, the final rate {meanings['min_ratio']}. {_schedules_that_take(place)}"


def _is_level_of_groups(known: Collection[str]) -> bool:
    """Whether `known` are the keys of the top level or of a group, and not the arguments of a function."""
    return "optimizer" in known


def _presets_that_take(key: str) -> str:
    if key in ("lr", "schedule") or _taking(key, optaxext, ["adafactor"]):
        return ""
    takers = [f"presets.{name}" for name in _taking(key, presets, presets.__all__)]
    return f"The optimizer {' or '.join(takers)} takes {key}. " if takers else ""


def _schedules_that_take(place: str) -> str:
    if not place.startswith("schedule."):
        return ""
    takers = _taking(place.removeprefix("schedule."), schedules, schedules.__all__)
    return f"The schedule {' or '.join(takers)} takes it. " if takers else ""


def _taking(key: str, module: ModuleType, names: Iterable[str]) -> list[str]:
    """Lists those of the functions `names` in `module` that have a parameter called `key`."""
    return [name for name in names if key in inspect.signature(getattr(module, name)).parameters]


def _look_up(key: str, table: Mapping[str, str]) -> str:
    for pattern, value in table.items():
        if re.fullmatch(pattern, key):
            return value
    return ""
