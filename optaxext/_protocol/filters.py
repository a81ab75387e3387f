"""NNX filters as selectors.

A filter reads a variable's type. `nnx.Optimizer` shows that to `init`, but hands `update` bare arrays. So `init` writes
the paths that each filter picks into the state, and the transformation is built from those.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, ParamSpec

import jax
import optax

from optaxext._protocol.context import provided, received
from optaxext._protocol.descriptions import describes
from optaxext._tree.boxes import is_box
from optaxext._tree.paths import Leaves
from optaxext._tree.selectors import Paths, is_nnx_filter

Arguments = ParamSpec("Arguments")
Factory = Callable[Arguments, optax.GradientTransformationExtraArgs]

_FIELDS_WITH_SELECTORS = ("select", "axes", "masks")


@describes(inner=("inner",), mirrors=("picked",))
class FilteredState(NamedTuple):
    """For each filter, by its place among the arguments, a key for each path that it picks. It holds no array."""

    picked: dict[str, dict[str, None]]
    inner: Any


def accepting_filters(factory: Factory[Arguments]) -> Factory[Arguments]:
    """A decorator that makes `factory` take an NNX filter wherever it takes a selector."""

    @functools.wraps(factory)
    def build(*args: Arguments.args, **kwargs: Arguments.kwargs) -> optax.GradientTransformationExtraArgs:
        filters: list[Any] = []

        def collect(nnx_filter: Any) -> Any:
            filters.append(nnx_filter)
            return nnx_filter

        _substituted((args, kwargs), collect)
        checked = factory(*args, **kwargs)
        if not filters:
            return checked

        def built_for(picked: Mapping[str, Collection[str]]) -> optax.GradientTransformationExtraArgs:
            selectors = (Paths(repr(own), picked[str(place)]) for place, own in enumerate(filters))
            positional, named = _substituted((args, kwargs), lambda own: next(selectors))
            return factory(*positional, **named)

        def init(params: optax.Params) -> FilteredState:
            leaves = Leaves.of(params)
            picked = {str(place): dict.fromkeys(_pick(own, params, leaves)) for place, own in enumerate(filters)}
            return FilteredState(params if leaves.is_placeholder else picked, built_for(picked).init(params))

        def update(updates: optax.Updates, state: Any, params: optax.Params = None, **extra: Any) -> tuple[Any, Any]:
            with received(state) as context, provided(context, state.inner):
                updates, inner = built_for(state.picked).update(updates, state.inner, params, **extra)
            return updates, FilteredState(state.picked, inner)

        return optax.GradientTransformationExtraArgs(init, update)

    return build


def _pick(nnx_filter: Any, params: Any, leaves: Leaves) -> list[str]:
    """The paths that the filter picks. A leaf of another group may be of any type, so it counts as picked."""
    nnx = sys.modules["flax.nnx"]
    predicate = nnx.filterlib.to_predicate(nnx_filter)
    reads_variables = any(word in repr(predicate) for word in ("OfType", "WithTag"))
    if reads_variables and leaves.arrays and not any(isinstance(node, nnx.Variable) for node in leaves.nodes.values()):
        raise ValueError(
            f"The filter {nnx_filter!r} reads NNX variables, but the parameters hold bare arrays. "
            "Pass nnx.state(model, ...) to init, or select by path."
        )
    keyed = jax.tree.leaves_with_path(params, is_leaf=lambda node: node is None or is_box(node))
    picked = []
    for path, (keys, node) in zip(leaves.nodes, keyed, strict=True):
        if node is None or predicate(tuple(map(_value_of, keys)), node):
            picked.append(path)
    return picked


def _value_of(key: Any) -> Any:
    return next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))


def _substituted(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to each filter in `value`, in order. A container in which nothing changes is not copied."""
    if is_nnx_filter(value):
        return change(value)
    if type(value) in (list, tuple):
        parts = [_substituted(part, change) for part in value]
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else type(value)(parts)
    if isinstance(value, Mapping):
        items = list(value.items())
        new_items = _substituted(items, change)
        return value if new_items is items else dict(new_items)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("optaxext."):
        fields = {name: getattr(value, name) for name in _FIELDS_WITH_SELECTORS if hasattr(value, name)}
        new_fields = _substituted(fields, change)
        return value if new_fields is fields else dataclasses.replace(value, **new_fields)  # type: ignore[type-var]
    return value
