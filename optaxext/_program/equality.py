"""Keys that are equal for two equations only if they compute the same function."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_MAX_COMPARED_SIZE = 2**16


def equation_key(equation: Any, known: dict[Hashable, int]) -> Hashable:
    """`known` remembers the jaxprs seen so far."""
    name, settings = equation.primitive.name, equation.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        # The derivative rules are new objects at every call; the function's name stands for them.
        inner = settings["call_jaxpr"]
        settings = {"call_jaxpr": inner, "function": inner.jaxpr.debug_info.func_src_info}
    keys = ((key, _setting_key(value, known)) for key, value in sorted(settings.items()))
    return equation.primitive, equation.ctx, *keys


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
