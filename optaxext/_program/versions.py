"""All that is known here of how JAX spells a traced program, where that differs between its versions and flags."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

DEBUG, UNORDERED = "DebugEffect", frozenset({"DebugEffect", "IOEffect"})  # kinds of side effect

TILED_CALL = "optaxext_tile"

# The primitives that only call a program, and the parameters that may hold it.
_CALLS = frozenset({"jit", "remat2", "eval_jaxpr", "closed_call", "custom_jvp_call", "custom_vjp_call", TILED_CALL})
_CALLED = ("jaxpr", "call_jaxpr")
_CONTROL = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "shard_map": ("jaxpr",)}
_HIGH_LEVEL = "call_hi_primitive"  # under `jax_remat3`, a checkpoint or a checkpoint's name
_expansions: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Remat(NamedTuple):
    """`fenced` says of each operand whether it passes a barrier, which keeps XLA from reusing the forward pass."""

    policy: Any
    is_differentiated: bool = False
    fenced: Sequence[bool] = ()


def effect_kinds(program: Any) -> frozenset[str]:
    """The kinds of side effect that a jaxpr or an equation has. To name a mesh axis is none."""
    return frozenset(type(effect).__name__ for effect in program.effects) - {"NamedAxisEffect"}


def is_call(name: str, params: Mapping[str, Any]) -> bool:
    return (name in _CALLS and any(key in params for key in _CALLED)) or name == _HIGH_LEVEL


def program_jaxprs(name: str, params: Mapping[str, Any]) -> list[Any]:
    """The programs of a call, a branch or a loop. Those of a kernel or a reducer are not among them."""
    if name == _HIGH_LEVEL:
        return [_expansion(params["_prim"])]
    if name == "cond":
        return list(params["branches"])
    return [params[key] for key in _CONTROL.get(name, _CALLED if name in _CALLS else ()) if key in params]


def remat_of(name: str, params: Mapping[str, Any], operands: int) -> Remat | None:
    if name == _HIGH_LEVEL and hasattr(params["_prim"], "policy"):
        return Remat(params["_prim"].policy)
    if name != "remat2":
        return None
    flags = params["differentiated"] and params["prevent_cse"]
    return Remat(params["policy"], params["differentiated"], [flags] * operands if isinstance(flags, bool) else flags)


def shard_map_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    same = {name: params[name] for name in ("mesh", "check_vma")}
    specs = {name: tuple(params[name]) for name in ("in_specs", "out_specs")}
    return same | specs | {"axis_names": params["newly_manual_axes"]}


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations of a jaxpr, each followed by those inside it, be they a kernel's or a reducer's."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def without_dead_code(closed: Any, used: Sequence[bool] | None = None) -> Any:
    """Returns `closed` with only the `used` results and the work that they need, even in loops. All arguments stay."""
    used = [True] * len(closed.out_avals) if used is None else list(used)
    return closed.replace(jaxpr=partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)[0])


def pruned(closed: Any, used: Sequence[bool]) -> tuple[Any, list[bool]]:
    """Like `without_dead_code`, but drops the unread arguments too. It also returns which ones are read."""
    jaxpr, read = partial_eval.dce_jaxpr(closed.jaxpr, list(used))
    return closed.replace(jaxpr=jaxpr), read


def set_dead_code_rule(primitive: Any, rule: Callable[[list[bool], Any], tuple[list[bool], Any]]) -> None:
    """Newer JAX also says which mutable arguments are live, between the used results and the equation."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def embeds_constants() -> bool:
    """Whether closed-over arrays are part of a compiled program, where its memory figures leave them out."""
    return not getattr(jax.config, "jax_use_simplified_jaxpr_constants", False)


def _expansion(primitive: Any) -> Any:
    if hasattr(primitive, "policy"):
        return primitive.jaxpr
    if primitive not in _expansions:
        _expansions[primitive] = jax.make_jaxpr(primitive.expand)(*primitive.in_avals)
    return _expansions[primitive]
