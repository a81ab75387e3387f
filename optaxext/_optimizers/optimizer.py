"""An optimizer from the maths of one array. `optaxext.extend` makes this public, and ours are built on it too.

It adds what every optimizer needs and a rule could forget: the rate, weight decay, their checks and their reports.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxext._math.reads import Gradient, scale
from optaxext._optimizers.slots import Slot, read_slots, stored_arrays, written_slots
from optaxext._optimizers.states import check_state, is_built_in
from optaxext._protocol.descriptions import description_of
from optaxext._protocol.driver import from_rule
from optaxext._protocol.inputs import value_at
from optaxext._protocol.rule import DECAY_MASK, MATRICES, Leaf, LeafRule, Slots, Stepped, is_decayed
from optaxext._tree.axes import DEFAULT_AXES, AxesRules
from optaxext._tree.checks import check_rate, is_traced
from optaxext._tree.dtypes import statistics_dtype, widen
from optaxext._tree.selectors import Selector

Settings = TypeVar("Settings")
Rounding = Literal["stochastic"] | None

_TRACEABLE = (float, complex, np.floating, np.ndarray, jax.Array)


@dataclasses.dataclass(frozen=True)
class Step(Generic[Settings]):
    """What a rule is given for one step of one leaf. Its floats are float32 or wider, whatever the leaf's dtype.

    ```python
    from optaxext import extend

    def heavy_ball(step: extend.Step):
        velocity = 0.9 * step.slots["velocity"] + step.grad
        return -step.learning_rate * velocity, {"velocity": velocity}
    ```

    Attributes:
        leaf: Its shape and the roles of its axes.
        slots: Its state, by the names of its slots.
        settings: Those given to `optimizer`, with each schedule read at this step.
        learning_rate: That of this step.
        count: The number of earlier steps.
    """

    leaf: Leaf
    slots: Mapping[str, jax.Array]
    settings: Settings
    learning_rate: jax.Array
    count: jax.Array
    _grad: Gradient
    _param: jax.Array | None
    _owner: str

    @property
    def grad(self) -> jax.Array:
        """The gradient, after any clip."""
        return self._grad.value

    @property
    def param(self) -> jax.Array:
        """The parameter."""
        return widen(stored_param(self))


class DecayingAt(NamedTuple):
    """What a preset's rule returns, whose library multiplies weight decay by something other than the rate."""

    update: jax.Array
    slots: Slots
    rate: jax.Array


class _Scalars(NamedTuple):
    learning_rate: jax.Array
    weight_decay: jax.Array | None
    steps: jax.Array
    settings: Any
    slot_names: Any = None  # of the leaf's `Slot`s


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any


def optimizer(
    name: str,
    rule: Callable[[Step[Any]], tuple[jax.Array, Mapping[str, jax.Array]]],
    state: type,
    learning_rate: optax.ScalarOrSchedule,
    *,
    slots: Mapping[str, Slot] | Callable[[Leaf], Mapping[str, Slot]] | None = None,
    settings: Any = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    matrices: "Selector | None" = None,
    axes: AxesRules = DEFAULT_AXES,
    rounding: Rounding = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """The optimizer that applies `rule` to every trainable leaf: p = p + update - lr weight_decay p.

    ```python
    from typing import NamedTuple
    import jax, jax.numpy as jnp
    from optaxext import extend

    @extend.optimizer_state
    class SignState(NamedTuple):
        count: jax.Array
        learning_rate: jax.Array

    tx = extend.optimizer("sign", lambda step: (-step.learning_rate * jnp.sign(step.grad), {}), SignState, 0.5)
    assert tx.update(jnp.array(3.0), tx.init(jnp.array(1.0)))[0] == -0.5
    ```

    Args:
        name: For errors.
        rule: From a `Step`, the leaf's update and its new slots. Leaves that are alike share one trace of it. If it
            keeps the slices along `leaf.layout.stack` apart, `train_step` can step one layer at a time.
        state: A class with `optimizer_state`.
        learning_rate: A number or a schedule.
        slots: The `Slot`s of every leaf by name, or a function that gives those of a `Leaf`.
        settings: A tree that the rule gets as `step.settings`. A function in it is called with the count. Floats and
            arrays are traced. Other values, such as integers, flags and strings, stay as they are.
        weight_decay: A number or a schedule. It is multiplied by the rate, as in `optax.adamw`.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        matrices: A selector of the leaves for which `leaf.is_matrix` holds, if they have two axes besides their
            stack. They get rows and columns whatever their size. None selects no leaf.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`.
        rounding: "stochastic" rounds half-precision weights without bias, so that small updates count. None leaves
            that to a later link, such as `kahan_summation`.

    Returns:
        A transformation whose state is a `state`.
    """
    if not callable(rule):
        raise ValueError(f"rule must be a function of a Step, got {rule!r}. It returns (update, slots).")
    check_state(state)
    check_rate("learning_rate", learning_rate)
    check_rate("weight_decay", weight_decay)
    if not (rounding is None or (isinstance(rounding, str) and rounding == "stochastic")):
        raise ValueError(
            f'rounding must be "stochastic" or None, got {rounding!r}. For compensated sums, pass None and end the '
            "chain with ox.kahan_summation()."
        )
    decays = not is_off(weight_decay)

    def slots_of(leaf: Leaf) -> Mapping[str, Any]:
        return slots(leaf) if callable(slots) else slots or {}

    def stored(leaf: Leaf) -> Mapping[str, Any]:
        return stored_arrays(state, slots_of(leaf), leaf)

    def scalars(count: jax.Array) -> _Scalars:
        read = jax.tree.map(lambda own: own(count) if callable(own) and not isinstance(own, type) else own, settings)
        boxed = jax.tree.map(lambda own: own if isinstance(own, _TRACEABLE) else _Static(own), read)
        return _Scalars(value_at(learning_rate, count), value_at(weight_decay, count) if decays else None, count, boxed)

    def for_path(shared: _Scalars, path: str, leaf: Leaf) -> _Scalars:
        names = tuple(own for own, slot in slots_of(leaf).items() if isinstance(slot, Slot))
        return shared._replace(slot_names=_Static(names))

    def notes(leaf: Leaf) -> dict[str, Any]:
        factors = (leaf.layout.row_axes, leaf.layout.col_axes) if leaf.layout.factored else ()
        has_layout = is_built_in(state) or leaf.is_matrix or any(own.axes in factors for own in stored(leaf).values())
        told = {"decays": decays and is_decayed(leaf)} | ({"layout": leaf.layout} if has_layout else {})
        return told if matrices is None else told | {"matrix": leaf.is_matrix}

    leaf_rule = LeafRule(
        name,
        _with_weight_decay(name, rule),
        scalars,
        state,
        stored,
        axes,
        masks=({} if matrices is None else {MATRICES: matrices}) | {DECAY_MASK: weight_decay_mask},
        needs_params=decays,
        for_path=for_path,
        notes=notes,
        notes_its_decay=is_built_in(state),
        rounds=rounding is not None,
        factors_small=description_of(state).factors_small,
    )
    return from_rule(leaf_rule)


def lazy_grad(step: Step[Any]) -> Gradient:
    """The gradient as it is stored, and a clip's factors. Reductions that read it so store nothing."""
    return step._grad


def stored_param(step: Step[Any]) -> jax.Array:
    if step._param is None:
        raise ValueError(f"{step._owner} needs the parameters. Call update(grads, state, params).")
    return step._param


def is_off(setting: Any) -> bool:
    """Whether `setting` is None, or known to be 0."""
    return setting is None or not (callable(setting) or is_traced(setting) or float(setting))


def _floats_as(dtype: Any, scalars: Any) -> Any:
    def cast(number: jax.Array) -> jax.Array:
        return number.astype(dtype) if jnp.issubdtype(number.dtype, jnp.floating) else number

    return jax.tree.map(cast, scalars)


@functools.lru_cache(maxsize=256)
def _with_weight_decay(name: str, rule: Callable[..., Any]) -> Callable[..., Stepped]:
    def step(grad: Gradient, param: jax.Array, stored: Slots, leaf: Leaf, scalars: _Scalars) -> Stepped:
        dtype = statistics_dtype(leaf)
        rate, weight_decay, count, settings, names = jax.tree.map(
            lambda node: node.value if isinstance(node, _Static) else node,
            _floats_as(dtype, scalars),
            is_leaf=lambda node: isinstance(node, _Static),
        )
        if statistics_dtype(grad.array) != dtype:
            grad = Gradient(grad.value.astype(jnp.result_type(dtype, 1j) if jnp.iscomplexobj(grad.array) else dtype))
        slots = read_slots(stored, names, leaf)
        result = rule(Step(leaf, dict(slots), settings, rate, count, grad, param, name))
        update, new, rate = result if isinstance(result, DecayingAt) else (*_checked(name, result, slots, leaf), rate)
        if weight_decay is not None:
            decay = scale(widen(param), weight_decay.astype(rate.dtype) * rate)
            update = update.astype(decay.dtype) - decay
        return update, written_slots(new, stored, names, leaf, count)

    return step


def _checked(name: str, result: Any, slots: Slots, leaf: Leaf) -> Stepped:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ValueError(f"The rule of {name} must return (update, slots), with a dict of slots. Return {{}} for none.")
    update, new = result
    if jnp.shape(update) != leaf.shape:
        raise ValueError(
            f"The rule of {name} gives an update of shape {jnp.shape(update)} for a leaf of shape {leaf.shape}. "
            "Return one entry for each of the leaf's."
        )
    wanted, got = ({own: jnp.shape(array) for own, array in each.items()} for each in (slots, new))
    if got != wanted:
        raise ValueError(
            f"The rule of {name} returns the slots {got}, but was given {wanted}. Return each, as it is shaped."
        )
    return update, dict(new)
