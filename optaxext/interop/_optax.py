"""Optax's state, taken in as a checkpoint would be. Only its Adafactor and `MultiSteps` need translating."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import optax

from optaxext._tree.checks import check_flag
from optaxext._tree.states import find, require_state
from optaxext.checkpoint._changes import steps_taken
from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._planning import make_plan
from optaxext.checkpoint._raw_states import copy_of, entry_of, without_boxes
from optaxext.checkpoint._state_types import typed_optax_state
from optaxext.checkpoint._unfused import filled_in, without_stacks
from optaxext.checkpoint._values import Entry, unusable
from optaxext.interop._optax_factors import FactorConverter

Values = dict[Key, Any]


def from_optax(state: Any, like: Any, *, same_machine: bool = False) -> Any:
    """`like`, holding the moments, counts and open window of a run in Optax, so that it takes the same next steps.

    Each parameter's state goes to the group that trains it now. One `ValueError` lists all that does not fit.

    Optax's Adafactor chooses between axes of equal length by an unstable sort, which differs between CPUs and versions
    of NumPy, and its state does not record the choice. That matters for a shape such as (128, 128, 3, 3), though not
    for one whose sizes never fall. The factors are read as Optax would read them on the present machine. Orbax's
    restore with a target passes for a live state, so nothing asks for `same_machine` there.

    Our own choice is the same on every machine. Where three axes compete and Optax takes another pair, `presets.optax`
    and `presets.big_vision` warn, and this warns that it estimates the factors.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    params = {"kernel": jnp.ones((256, 128))}
    _, theirs = optax.adafactor(1e-2).update(params, optax.adafactor(1e-2).init(params), params)
    state = ox.interop.from_optax(theirs, ox.presets.optax(1e-2).init(params))
    ```

    Args:
        state: Optax's state, or the dicts and lists that Orbax or `flax.serialization` restores of it with no target.
        like: A fresh state of ours. Its boxes, dtypes and shardings are kept, and it may be abstract.
        same_machine: Whether this kind of CPU and this NumPy made the state. It is needed only for a stored state of
            Optax's Adafactor where axes of equal length compete, since Optax's choice then depends on both.

    Returns:
        A state with the structure of `like`.
    """
    check_flag("same_machine", same_machine)
    for tree in (state, like):
        require_state("from_optax", tree)
        if isinstance(tree, Mapping) and "opt_state" in tree:
            raise ValueError('from_optax takes the states of optimizers, got a whole run. Pass its ["opt_state"].')
    unpacked = without_stacks(like)
    keyed = Keyed.of(unpacked)
    wanted, problems = keyed.leaves, list[str]()
    values = without_boxes(Keyed.of(typed_optax_state(state, unpacked)).leaves, wanted)
    if reasons := [f"{key} {why}" for key, leaf in values.items() if (why := unusable(leaf, needs_value=True))]:
        raise ValueError("Optax's state cannot be read:\n  " + "\n  ".join(reasons))
    factors = FactorConverter(is_live=bool(find(state, optax.FactoredState)), same_machine=same_machine)
    values = _translated_windows(_translated_adafactor(values, wanted, factors, problems), wanted, problems)
    entries = {key: entry_of(key, leaf) for key, leaf in values.items()}
    plan = make_plan(entries, keyed, "error", keep_settings=True)
    lost = [entry.key for entry in plan.skipped.values() if _is_learned(entry)]
    if problems := problems + factors.problems() + plan.problems + [f"{key} has no place in like" for key in lost]:
        remedy = "Build like with the same optimizers and options for each parameter: presets.optax takes Optax's."
        lines = [line.replace("the checkpoint", "Optax's state") for line in [*problems, remedy]]
        raise ValueError("Optax's state does not fit like:\n  " + "\n  ".join(lines))
    if notes := plan.notes + factors.notes():
        warnings.warn(" ".join(notes), stacklevel=2)
    # A warmup that was part of Optax's schedule is as far on as the run is.
    warmups = [key for key in plan.fresh if key.field == "count" and "count" in key.facts.resuming.restart]
    found = plan.found | {key: entry for key in warmups if (entry := steps_taken(key, plan.found))}
    # The copies keep Optax's state alive when the result is donated.
    copies = {key: copy_of(values[entry.key]) for key, entry in found.items()}
    return filled_in(like, keyed, plan.fresh | copies)


def _translated_adafactor(values: Values, wanted: Values, factors: FactorConverter, problems: list[str]) -> Values:
    """Where `like` has our Adafactor, Optax's moments and the average after them go under its names."""
    ours = {(key.field, key.path): key for key in wanted if not key.facts.foreign and key.field in key.facts.mirrors}
    theirs = {(key.state, key.path) for key in wanted}
    translated, places = dict(values), set()
    for key in values:
        target = ours.get(("full", key.path)) or ours.get(("rows", key.path))
        if (
            key.state != optax.FactoredState.__name__
            or key.field != "v"
            or not target
            or (key.state, key.path) in theirs
        ):
            continue
        rows, cols, full = (translated.pop(key._replace(field=field)) for field in ("v_row", "v_col", "v"))
        own = key._replace(state=target.state)
        translated[own._replace(field="count", path="")] = values[key._replace(field="count", path="")]
        places.add((key.group, key.path))
        # What Optax does not use has the shape (1,), and so have the factors of a (1, 1) matrix.
        is_factored = full.shape == (1,) and (target.field == "rows" or wanted[target].ndim > 1)
        if is_factored != (target.field == "rows"):
            problems.append(f'"{key.path}" is factored {"in Optax" if target.field == "full" else "here"} only')
        elif target.field == "full":
            translated[own._replace(field="full")] = full
        else:
            shapes = wanted[target].shape, wanted[target._replace(field="cols")].shape
            rows, cols = factors.convert(key.path, rows, cols, shapes)
            translated |= {own._replace(field="rows"): rows, own._replace(field="cols"): cols}
    for key in values:
        is_momentum = (key.state, key.field) == (optax.EmaState.__name__, "ema") and (key.group, key.path) in places
        if is_momentum and (key.state, key.path) not in theirs and (target := ours.get(("momentum", key.path))):
            translated[key._replace(state=target.state, field=target.field)] = translated.pop(key)
    return translated


def _translated_windows(values: Values, wanted: Values, problems: list[str]) -> Values:
    """Unless `like` has `MultiSteps` too, its running mean becomes the buffer of `accumulate`."""
    name = optax.MultiStepsState.__name__
    if any(key.state == name for key in wanted):
        return values
    buffers = {key.path: key for key in wanted if key.field in key.facts.buffers}
    translated = {key: leaf for key, leaf in values.items() if key.state != name}
    for owner in dict.fromkeys(key.owner for key in values if key.state == name):
        means = {key.path: leaf for key, leaf in values.items() if key.owner == owner and key.field == "acc_grads"}
        size = int(to_numpy(values[owner._replace(field="mini_step")]))
        if targets := [buffers[path] for path in means if path in buffers]:
            own = owner._replace(state=targets[0].state)
            translated |= {own._replace(field=key.field, path=key.path): means[key.path] for key in targets}
            steps = int(to_numpy(values[owner._replace(field="gradient_step")]))
            translated |= dict(_window(own, size, steps))
        elif size:
            problems.append(f"{owner} holds {size} micro-batches, and like has no window for them: add accumulate")
    return translated


def _window(owner: Key, size: int, steps: int) -> Iterator[tuple[Key, Any]]:
    for field, path, value in (("window", "size", size), ("window", "weight", size), ("progress", "steps", steps)):
        yield owner._replace(field=field, path=path), value


def _is_learned(entry: Entry) -> bool:
    """Counters and settings that `like` has no use for can go."""
    key = entry.key
    return (key.is_per_parameter or bool(entry.shape) or not key.state) and not key.facts.resuming.optional
