"""Facts read from a traced program."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from optaxext._tree.sharding import is_zero_update

_MAX_COMPARED_SIZE = 2**16
_KEEP_ZERO = {"broadcast_in_dim", "convert_element_type", "copy", "mul", "neg", "pvary", "reshard"}


def constant_zeros(function: Callable[[], Mapping[str, jax.Array]]) -> set[str]:
    """The keys of the results that are zero whatever the inputs are. Some such results may be missed."""
    closed, results = jax.make_jaxpr(function, return_shape=True)()
    zeros = set()

    def is_zero(atom: Any) -> bool:
        return not np.any(atom.val) if isinstance(atom, Literal) else atom in zeros

    for equation in closed.jaxpr.eqns:
        if is_zero_update(equation) or (equation.primitive.name in _KEEP_ZERO and any(map(is_zero, equation.invars))):
            zeros.update(equation.outvars)
    return {key for key, atom in zip(sorted(results), closed.jaxpr.outvars, strict=True) if is_zero(atom)}


def nested_equations(equation: Any) -> Iterator[Any]:
    """`equation`, and all that lie inside it."""
    yield equation
    for jaxpr in jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield from nested_equations(inner)


def survives_vmap(equation: Any) -> bool:
    """A callback may refuse to be batched, and some generators give other random bits when they are."""
    words = ("callback", "random_", "rng_")
    return not any(word in inner.primitive.name for inner in nested_equations(equation) for word in words)


def equation_key(equation: Any, known: dict[Hashable, int]) -> Hashable:
    """Equal for two equations only if they compute the same function. `known` remembers the jaxprs seen so far."""
    name, settings = equation.primitive.name, equation.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        # The derivative rules are new objects at every call; the function's name stands for them.
        inner = settings["call_jaxpr"]
        settings = {"call_jaxpr": inner, "function": inner.jaxpr.debug_info.func_src_info}
    return equation.primitive, *((key, _setting_key(value, known)) for key, value in sorted(settings.items()))


def value_key(value: Any) -> Hashable:
    """Small host constants are compared by their bytes, and all others by identity."""
    if isinstance(value, jax.Array) or np.size(value) > _MAX_COMPARED_SIZE:
        return id(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def _setting_key(value: Any, known: dict[Hashable, int]) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        if id(value) not in known:
            # Numbering the distinct jaxprs keeps keys short, and quick to hash.
            known[id(value)] = known.setdefault(_jaxpr_key(value, known), len(known))
        return "jaxpr", known[id(value)]
    if isinstance(value, list | tuple):
        return tuple(_setting_key(part, known) for part in value)
    try:
        hash(value)
    except TypeError:
        return "object", id(value)
    return type(value).__name__, value


def _jaxpr_key(closed: Any, known: dict[Hashable, int]) -> Hashable:
    jaxpr = getattr(closed, "jaxpr", closed)
    variables = [*jaxpr.constvars, *jaxpr.invars, *(var for equation in jaxpr.eqns for var in equation.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}

    def names(atoms: Any) -> Hashable:
        return tuple((value_key(atom.val), atom.aval) if isinstance(atom, Literal) else numbers[atom] for atom in atoms)

    return (
        tuple(map(value_key, getattr(closed, "consts", ()))),
        tuple(var.aval for var in variables),
        tuple((equation_key(equation, known), names(equation.invars)) for equation in jaxpr.eqns),
        names(jaxpr.outvars),
    )
